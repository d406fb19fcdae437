SENTENCES = [text.split() for text in ("The cat sat", "A dog barked .", "", "Dogs ran", "The dog sat", "猫 が 寝た")]
TAGS = [text.split() for text in ("D N V", "D N V P", "", "N V", "D N V", "N P V")]
TEXTS = ["A good film!", "a bad film", "", "Not good, not at all", "हिन्दी film", "很好 and unseen", "a good plot"]
TREES = ["(1 (1 good) (0 film))", "(0 (0 not) (1 (1 good) (0 film)))", "(1 good)", "(0 a bad film)", "(1 (0 so) fine)"]

SAMPLES = {
    "SequenceTagger": lambda: (SENTENCES, TAGS, {}),
    "TextClassifier": lambda: (TEXTS, ["p", "q", "r", "q", "r", "p", "p"], {}),
    "TreeClassifier": lambda: (TREES, [1, 0, 1, 0, 1], {}),
}
ARGUMENTS = {name: {"embedding_dim": 4} for name in SAMPLES}
ARGUMENTS["TextClassifier"]["encoder"] = "bag"
