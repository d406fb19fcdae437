NAMES = "HedgeClassifier", "HedgeRegressor"
ARGUMENTS = {name: {"hidden_layer_sizes": (6, 5)} for name in NAMES}
CHECK_ARGUMENTS = {name: {"hidden_layer_sizes": (16,), "epochs": 5} for name in NAMES}
