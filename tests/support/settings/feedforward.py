CHECK_ARGUMENTS = {name: {"epochs": 9} for name in ("MLPClassifier", "MLPRegressor")}
