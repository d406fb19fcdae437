ARGUMENTS = {
    "RBM": {"persistent": True, "n_chains": 5, "learn_variance": True},
    "DBN": {"hidden_layer_sizes": (4, 5), "label_units": True, "fine_tuning": "wake_sleep", "fine_tune_epochs": 2},
    "DBNClassifier": {"hidden_layer_sizes": (4, 5), "hidden": ("binary", "gaussian"), "pretrain_epochs": 3},
    "DBNRegressor": {"pretrain_epochs": 3, "partial_supervision": "first"},
}

CHECK_ARGUMENTS = {
    "RBM": {"n_components": 4, "epochs": 2},
    "RBMImputer": {"n_components": 4, "epochs": 2},
    "DBN": {"hidden_layer_sizes": (4,), "epochs": 2},
    "DBNClassifier": {"hidden_layer_sizes": (16,), "pretrain_epochs": 2, "epochs": 30},
    "DBNRegressor": {"hidden_layer_sizes": (16,), "pretrain_epochs": 2, "epochs": 30},
}
