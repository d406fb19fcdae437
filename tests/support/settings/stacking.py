NETWORKS = "DSNClassifier", "DSNRanker", "DSNRegressor"

ARGUMENTS = {name: {"n_steps": 1, "early_stopping": False} for name in NETWORKS} | {"StumpSelector": {"n_stumps": 3}}

QUICK = {"n_components": 20, "n_modules": 2, "n_steps": 1, "rbm": False}
CHECK_ARGUMENTS = dict.fromkeys(NETWORKS, QUICK)
CHECK_ARGUMENTS["StumpSelector"] = {"n_stumps": 3}
