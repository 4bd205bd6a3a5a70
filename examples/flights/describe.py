"""Say what a model goes by: describe.py MODEL CARD TOP."""

import json
import sys
from pathlib import Path


def main(model: str, card: str, top: str) -> None:
    fitted = json.loads(Path(model).read_text())
    weights = zip(fitted["features"], fitted["weights"], strict=True)
    strongest = sorted(weights, key=lambda pair: -abs(pair[1]))[: int(top)]
    lines = [
        f"{name}: {weight:+.1f} minutes per standard deviation\n" for name, weight in strongest
    ]
    Path(card).write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
