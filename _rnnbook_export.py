"""Starts `rnnbook-export`. Outside the package, as it must run before TensorFlow is imported."""

import os


def main() -> int:
    # The command owns its process, and promises an error of one line.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    from keras_rnnbook.export import command

    return command.main()
