"""Gradient methods, the models that train by them, and the online learner."""
