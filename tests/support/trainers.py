"""A trainer with a real DataLoader. On SIGTERM it ends its epoch, and saves a file."""

TRAINER = """
import multiprocessing, signal, sys, torch
stopping = []
loader = torch.utils.data.DataLoader(
    range(8), num_workers=2, persistent_workers=True, multiprocessing_context="fork"
)
list(loader)
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
print("up")
while not stopping:
    list(loader)
assert len(list(loader)) == 8
with open(sys.argv[1], "w") as file:
    file.write(f"{len(multiprocessing.active_children())} workers")
"""
