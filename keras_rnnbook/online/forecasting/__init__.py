"""The parts of `OnlineForecaster`."""
