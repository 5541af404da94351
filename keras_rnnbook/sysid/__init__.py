"""System identification: records, AR and NARX, least squares and diagnostics."""
