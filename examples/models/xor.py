"""XOR: no line separates it, and one hidden layer does."""

import argparse

from graphdl.models import LinearClassifier, MLPClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="changes nothing: this example is always quick")
    parser.parse_args()

    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    print(f"{'rows':18}{X}\n{'labels':18}{y}")
    for model in LinearClassifier(random_state=0), MLPClassifier(hidden_layer_sizes=(16,), random_state=0):
        model.fit(X, y)
        chances = model.predict_proba(X)[:, 1].round(2).tolist()
        print(
            f"{type(model).__name__:18}{model.predict(X).tolist()}  accuracy {model.score(X, y):4.0%}  P(1) {chances}"
        )


if __name__ == "__main__":
    main()
