"""The parts of `train_kge.py`."""
