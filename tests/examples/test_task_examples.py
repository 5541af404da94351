"""Each task example, run as a script with `--quick`, must learn what its baseline cannot."""

import io
import re
import shutil
import wave
import zipfile

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def read_scores(output):
    """Return the percentage that an example printed for each method."""
    scores = re.findall(r"^(.+): ([\d.]+)%", output, re.MULTILINE)
    return {method: float(score) for method, score in scores}


@pytest.mark.optimised
def test_vowels_beats_the_mean_frame(run_example):
    """The real utterances come inside sktime, so none need making up."""
    output = run_example("vowels", "--validate")
    scores = read_scores(output)
    assert "of 90 held-out utterances" in output
    assert scores["Bidirectional LSTM"] > scores["Nearest mean frame"] > 70


def test_appliances_gives_the_stock_models_answers_frame_by_frame(run_example):
    output = run_example("appliances", "--validate")
    scores = read_scores(output)
    streamed = [score for method, score in scores.items() if "frame by frame" in method]
    assert streamed == [scores["Stock model, whole window"]] * 3
    assert streamed[0] > 10  # by chance
    assert max(map(float, re.findall(r"within (\S+);", output))) < 1e-4


def test_atis_uses_later_words_and_survives_new_words_and_tags(run_example, tmp_path):
    def write(split, sentences):
        lines = []
        for sentence in sentences:
            lines.append("# text = made up")
            for i, token in enumerate(sentence.split(), 1):
                word, tag = token.split("/")
                lines.append("\t".join([str(i), word, word, tag, *"______"]))
            lines.append("")
        (tmp_path / "ud_english_atis" / f"en_atis-ud-{split}.conllu").write_text("\n".join(lines))

    def sentences(cities):
        # Only the word after "book" tells its tag.
        forms = ["book/VERB flights/NOUN to/ADP {}/PROPN", "book/NOUN about/ADP {}/PROPN"]
        return [forms[i % 2].format(f"city{i}") for i in cities]

    (tmp_path / "ud_english_atis").mkdir()
    write("train", sentences(range(200)))
    write("test", [*sentences(range(200, 228)), "book/VERB flights/SYM"])
    output = run_example("atis")
    scores = read_scores(output)
    # The model misses only the tag that training lacks.
    assert "Bidirectional LSTM: 99.00% of 100 test words, 28 of 28 unknown ones" in output
    assert scores["Most frequent tag"] < 90


@pytest.mark.optimised
def test_cmudict_learns_a_spelling_rule_and_accepts_any_variant(run_example, tmp_path):
    random = np.random.default_rng(0)
    sounds = {"a": "AA", "b": "B", "i": "IY", "o": "OW", "t": "T", "x": "K S"}
    words = sorted({"".join(random.choice(list(sounds), n)) for n in random.integers(3, 6, 2500)})
    lines = []
    for word in words:
        # Stress is random, and for some words only the second variant follows the rule.
        spoken = " ".join(sounds[c] + (str(random.integers(3)) * (c in "aio")) for c in word)
        if random.random() < 0.25:
            lines.append(f"{word} {' '.join(random.choice(['CH', 'JH', 'SH', 'ZH'], 4))}")
            word += "(2)"
        lines.append(f"{word} {spoken} # made up")
    (tmp_path / "cmudict").mkdir()
    (tmp_path / "cmudict" / "cmudict.dict").write_text("\n".join(lines) + "\n")

    output = run_example("cmudict", "--epochs", "12")
    scores = read_scores(output)
    counts = re.search(r"([\d,]+) training words, (\d+) test words", output).groups()
    assert 0.95 * len(words) < sum(int(n.replace(",", "")) for n in counts) < len(words)
    assert scores["Letter by letter"] > 50
    assert scores["Greedy"] < 15
    assert scores["Beam of 4"] < 15
    assert (tmp_path / "plots" / "cmudict_alignment.png").is_file()


def test_shakespeare_learns_words_and_adapts_to_new_ones(run_example, tmp_path):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcde"), 7)) for _ in range(16)]
    # The last tenth, which is scored, has four words that the rest lacks.
    text = " ".join([*random.choice(words[:12], 4500), *random.choice(words[4:], 500)])
    (tmp_path / "tinyshakespeare").mkdir()
    (tmp_path / "tinyshakespeare" / "input.txt").write_text(text)

    output = run_example("shakespeare", "--epochs", "2")
    nats = {name: float(x) for name, x in re.findall(r"(.+): ([\d.]+) nats", output)}
    assert nats["LSTM with dynamic evaluation"] < nats["LSTM"] < nats["Trigram counts"]
    sample = output.split("\n\n")[1].split()
    assert np.isin(sample, words).mean() > 0.8
    assert (tmp_path / "plots" / "shakespeare.onnx").is_file()


@pytest.mark.optimised
@pytest.mark.skipif(not all(map(shutil.which, ["make", "awk", "cc"])), reason="needs C tools")
def test_digits_are_heard_alike_in_a_batch_block_by_block_and_in_c(run_example, tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "fsdd").mkdir()
    with zipfile.ZipFile(tmp_path / "fsdd" / "recordings.zip", "w") as archive:
        for digit, take in np.ndindex(3, 55):
            # Each digit is a tone of its own, which swells and fades.
            length = random.integers(1200, 1600)
            tone = np.hanning(length) * np.sin(0.4 * 2**digit * np.arange(length))
            with wave.open(content := io.BytesIO(), "wb") as writer:
                writer.setparams((1, 2, 8000, 0, "NONE", ""))
                writer.writeframes((3000 * tone).astype("int16").tobytes())
            archive.writestr(f"top/recordings/{digit}_theo_{take}.wav", content.getvalue())

    output = run_example("digits", "--epochs", "40")
    scores = read_scores(output)
    assert "150 training digits, 15 to score" in output
    assert scores["One padded batch"] == scores["Block by block"] == scores["C"] < 20
    assert scores["C in int8"] < 20
