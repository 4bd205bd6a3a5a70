"""Train a tiny Llama on a mix of prose and code, with Hugging Face's Trainer.

python examples/datasets/language.py

Each record is a document, and each token a byte. `pack` joins documents into rows of one length,
with no padding, and gives `position_ids` that start again at each document. The model uses them to
keep attention within a document.

The text comes with Python: the help topics of `pydoc`, and modules of the standard library. It is
by the Python Software Foundation and Python's contributors, under the PSF License Agreement.
"""

import argparse
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics as help_topics
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

import headrace

PROSE, CODE = "python-prose", "python-code"
WEIGHTS = {PROSE: 0.7, CODE: 0.3}
END_OF_DOCUMENT = 256
ROW_TOKENS = 128
BATCH_SIZE = 16
NO_LABEL = -100
"""The label that Transformers leaves out of the loss."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="localhost:9092")
    parser.add_argument("--steps", type=int, default=200)
    return parser.parse_args()


def tokenize(documents: Iterable[bytes]) -> pa.Table:
    tokens = [np.frombuffer(document, np.uint8) for document in documents]
    return pa.table({"input_ids": tokens})


def load_once(broker: str) -> None:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    sources = {PROSE: map(str.encode, help_topics.values()), CODE: map(Path.read_bytes, modules)}
    with headrace.Admin(broker) as admin:
        existing = {topic.name for topic in admin.list_topics()}
    with headrace.Producer(broker) as producer:
        for topic, documents in sources.items():
            if topic not in existing:
                producer.send_table(topic, tokenize(documents))


def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    batch = torch.utils.data.default_collate(rows)
    # A document's first token cannot be predicted from the document before it.
    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, NO_LABEL)
    return batch | {"labels": labels}


def make_model() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=END_OF_DOCUMENT + 1,
        bos_token_id=None,
        eos_token_id=END_OF_DOCUMENT,
        max_position_embeddings=ROW_TOKENS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        # Transformers finds documents by `position_ids` only with no cache and no attention mask.
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def main(broker: str, steps: int) -> None:
    load_once(broker)
    torch.manual_seed(0)
    pack = headrace.Pack("input_ids", length=ROW_TOKENS, eos=END_OF_DOCUMENT)
    with (
        headrace.Stream(
            broker, WEIGHTS, batch_size=BATCH_SIZE, pack=pack, shuffle=True, format="torch"
        ) as stream,
        TemporaryDirectory() as output,
    ):
        print(f"An epoch has {stream.num_rows:,} rows of {ROW_TOKENS} tokens.")
        arguments = TrainingArguments(
            output,
            per_device_train_batch_size=BATCH_SIZE,
            max_steps=steps,
            learning_rate=0.005,
            logging_first_step=True,
            logging_steps=max(steps // 5, 1),
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(make_model(), arguments, data_collator=collate, train_dataset=stream)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    for entry in trainer.state.log_history:
        if "loss" in entry:
            print(f"Step {entry['step']}: training loss {entry['loss']:.2f}")


if __name__ == "__main__":
    main(**vars(parse_arguments()))
