ZeroLearner = None
