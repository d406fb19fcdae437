import gzip

import pytest

from graphdl.models.sequences import read_columns, read_conllu, read_word_vectors


def conllu(*words):
    return "".join(f"{i}\t{form}\t_\t{tag}\t{tag.lower()}" + "\t_" * 5 + "\n" for i, form, tag in words)


CONLLU = "# text = can't\n" + conllu(("1-2", "can't", "_"), (1, "ca", "AUX"), (2, "n't", "PART"), (2.1, "go", "VERB"))
CONLLU += "\n" + conllu((1, "1 000", "NUM"), (2, "#", "SYM"))
COLUMNS = "Zoë NNP B-per\n, , O\n\n# # O\n8\u00a01/2 CD B-n\n"
TAGGED = [["Zoë", ","], ["#", "8\u00a01/2"]], [["B-per", "O"], ["O", "B-n"]]


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.txt", encoding="utf-8"):
        content = text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write


def test_conllu_gives_the_syntactic_words_and_any_field(file):
    words = [["ca", "n't"], ["1 000", "#"]]
    assert read_conllu(file(CONLLU)) == (words, [["AUX", "PART"], ["NUM", "SYM"]])
    windows = file("\ufeff" + CONLLU.replace("\n", "\r\n"), "data.gz")
    assert read_conllu(windows, "xpos") == (words, [["aux", "part"], ["num", "sym"]])


@pytest.mark.parametrize(
    "text",
    [
        COLUMNS,
        COLUMNS.replace(" ", "\t"),
        COLUMNS.replace(" ", "   ").replace("\n", " \r\n"),
        "\ufeff-DOCSTART- -X- O\n\n\n" + COLUMNS.strip(),
        "# id = 1\n" + COLUMNS,
        "#a note\n" + COLUMNS.replace(" ", "\t").replace("\n\n", "\n\t\t\n"),
        "Word POS Tag\n" + COLUMNS,
    ],
)
def test_columns_as_people_write_them(file, text):
    assert read_columns(file(text)) == TAGGED


def test_columns_by_position_separator_and_encoding(file):
    assert read_columns(file(COLUMNS, encoding="latin-1"), encoding="latin-1") == TAGGED
    text = 'B-loc,New York\nO,","\n,\nO,go\n'
    assert read_columns(file(text), 1, 0, separator=",") == ([["New York", ","], ["go"]], [["B-loc", "O"], ["O"]])


def test_comments_are_no_tokens_and_have_no_say_in_the_separator(file):
    assert read_columns(file("# newdoc\n# O\n\n# newpar\ngo B\n")) == ([["#"], ["go"]], [["O"], ["B"]])
    assert read_columns(file("# sentence one\n# of two\nNew York\tB\n")) == ([["New York"]], [["B"]])


def test_a_long_file_without_sentence_breaks_is_pointed_out(file):
    with pytest.warns(UserWarning, match="no blank lines .* 2000 tokens"):
        read_columns(file("go O\n" * 2000))


@pytest.mark.parametrize("argument", [{"token": "word"}, {"tag": None}, {"separator": "||"}, {"separator": ""}])
def test_a_wrong_argument_is_named(file, argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))} must be"):
        read_columns(file(COLUMNS), **argument)


def test_quotes_between_tabs_are_tokens_unless_a_spreadsheet_wrote_them(file):
    text = '"\tO\n"so"\tO\n""""\tO\n"go"\t"B"\n'
    assert read_columns(file(text)) == ([['"', '"so"', '"', "go"]], [["O", "O", "O", "B"]])


@pytest.mark.parametrize("header", ["", "3 2\n"])
def test_vectors_with_and_without_a_header(file, header):
    path = file(header + "the 0.5 -1 \n. . . 1e-1 2\n7\t3\t4\n\n")
    words, vectors = read_word_vectors(path)
    assert (words, vectors.ravel().tolist()) == (["the", ". . .", "7"], pytest.approx([0.5, -1, 0.1, 2, 3, 4]))
    assert read_word_vectors(path, limit=1)[0] == ["the"]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_conllu, CONLLU + "3\tshort\t_\tX\n", "line 9: expected 10 fields"),
        (read_conllu, CONLLU + conllu((3, "a\tb", "X")), "line 9: expected 10 fields"),
        (read_conllu, CONLLU + conllu((3, "", "X")), "line 9: expected 10 fields"),
        (read_conllu, CONLLU + conllu(("x", "a", "X")), "line 9: not CoNLL-U"),
        (read_conllu, CONLLU.replace("\n\n", "\n"), "line 6: expected word 3"),
        (read_conllu, "# nothing\n", "holds no sentences"),
        (read_columns, "lost O\n" + COLUMNS, "line 1: expected 3 columns"),
        (read_columns, "a\tO\n\tO\n", "line 2: the token or its tag is missing"),
        (read_columns, "a\tO\nb\tO\nc\t\n", "line 3: expected 2 columns"),
        (read_columns, "a,O\n", "line 1: too few columns .* separator"),
        (read_columns, "1 to O\n2 Rome B\n\n1 go O\n", "line 4: column 0 only counts the tokens"),
        (read_columns, "id token tag\n0 to O\n\n0 Rome B\n", "line 4: column 0 only counts the tokens"),
        (read_columns, "", "holds no sentences"),
        (read_word_vectors, "a 1 2\nb 1\n", "line 2: expected a word and 2"),
        (read_word_vectors, "a 1 2\nb 0.5 1 2\n", "line 2: expected a word and 2"),
        (read_word_vectors, "a 1 2\nb 1 2 3\n", "line 2: expected a word and 2"),
        (read_word_vectors, "a 1 2\nb 1 nan\n", "line 2: expected a word and 2"),
        (read_word_vectors, "a,1,2\n", "line 1: expected a word and some"),
        (read_word_vectors, "2 2\na 1 2\n", "line 1: it announces 2 words, but 1 follow"),
    ],
)
def test_a_malformed_file_is_an_error_with_its_line(file, read, text, message):
    with pytest.raises(ValueError, match=f"data.txt.* {message}"):
        read(file(text))


def test_a_file_that_is_not_the_expected_text_is_named(file):
    with pytest.raises(ValueError, match="line 2: not text in utf-8"):
        read_columns(file("a O\nZoë B\n", encoding="latin-1"))
    (path := file(COLUMNS, "data.gz")).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"data\.gz, line \d: cannot be read"):
        read_columns(path)
