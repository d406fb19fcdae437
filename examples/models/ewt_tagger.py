"""Parts of speech on UD English EWT, with a BiLSTM over words and affixes. `--quick` uses a few made-up sentences."""

import argparse
import itertools

from graphdl.models import SequenceTagger
from graphdl.models.datasets import load_ewt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    choices = ["The", "A"], ["dog", "book", "singer"], ["jumped", "barked", "waited"], ["loudly", "slowly"], ["."]
    sentences = [list(words) for words in itertools.product(*choices)]
    tags = [["DET", "NOUN", "VERB", "ADV", "PUNCT"]] * len(sentences)
    train, held_out = (sentences[:30], tags[:30]), {"development": (sentences[30:], tags[30:])}
else:
    train, development, test = load_ewt()
    held_out = {"development": development, "test": test}

tagger = SequenceTagger(random_state=options.seed, verbose=True).fit(*train)
for name, split in held_out.items():
    print(f"{name} accuracy {tagger.score(*split):.2%}")

nonsense = ["The", "glorper", "snarfled", "blithely", "."]
print(*(f"{word}/{tag}" for word, tag in zip(nonsense, tagger.predict([nonsense])[0])))
