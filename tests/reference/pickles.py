"""Reads the pickles of `tests/stored/`."""

import gzip
import pickle


def read_pickle(folder, name):
    return pickle.loads(gzip.decompress((folder / f"{name}.pkl.gz").read_bytes()))
