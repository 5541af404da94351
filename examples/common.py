"""The flags and the plotting that the examples share."""

import argparse
import os
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.
matplotlib.use("Agg")  # Plots go to files, so no display is needed.


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with `--quick`, `--output` and `--seed`, to which an example may add its own."""
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("--quick", action="store_true", help="a short run, with poorer results")
    flags.add_argument(
        "--output",
        type=Path,
        default=Path("output"),
        metavar="DIR",
        help="where the plot goes (default: output/)",
    )
    flags.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    return flags


def save(figure: Figure, path: Path) -> None:
    """Writes the figure, making its folder if need be, and says where it went."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120, bbox_inches="tight")
    print(f"Saved {path}")
