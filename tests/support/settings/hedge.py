ARGUMENTS = {"HedgeClassifier": {"hidden_layer_sizes": (6, 5)}}
CHECK_ARGUMENTS = {"HedgeClassifier": {"hidden_layer_sizes": (16,), "epochs": 5}}
