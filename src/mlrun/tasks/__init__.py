"""What the user brought, ready to train, check or predict with. No other package asks which kind of model that is.

Each kind is a subpackage. To add one, subclass Task (task.py) and Predictor (predictor.py), whose defaults refuse
whatever is not overridden, list it in kinds.py, and recognise it in detection.py. Work that trains by itself
subclasses OwnRunner (runner.py) instead.
"""
