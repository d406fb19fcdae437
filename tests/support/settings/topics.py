NAMES = "ReplicatedSoftmax", "OverReplicatedSoftmax"
ARGUMENTS = {name: {"batch_size": 16} for name in NAMES}
CHECK_ARGUMENTS = {name: {"n_components": 3, "epochs": 1, "batch_size": 16} for name in NAMES}
CHECK_ARGUMENTS["OverReplicatedSoftmax"]["full_epochs"] = 0
