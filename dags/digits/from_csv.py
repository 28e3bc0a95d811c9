"""Turn a folder of CSV files into a training set and a held-out set. A row is 64 pixels from 0 to 16, and a label."""

import argparse
import json
from pathlib import Path

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("--source", "--out", "--logs"):
        parser.add_argument(folder, type=Path, required=True)
    arguments = parser.parse_args()

    files = sorted(arguments.source.glob("*.csv"))
    lines = [line for file in files for line in file.read_text().splitlines() if line.strip()]
    (arguments.logs / "metrics.json").write_text(json.dumps({"rows": len(lines)}))
    print(f"Read {len(lines)} rows from {len(files)} files")
    if lines:
        rows = np.random.default_rng(7).permutation(np.loadtxt(lines, delimiter=",", ndmin=2))
        images, labels, cut = (rows[:, :64] / 16).astype("float32"), rows[:, 64].astype(int), len(rows) // 5
        parts = {"x_train": images[cut:], "y_train": labels[cut:], "x_test": images[:cut], "y_test": labels[:cut]}
        np.savez(arguments.out / "digits.npz", **parts)


if __name__ == "__main__":
    main()
