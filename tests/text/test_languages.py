"""Text in any language and script is trained on, split and scored as English is."""

# ruff: noqa: RUF001, E501 - the letters of other scripts are meant

import csv
import io
import random
import string

import pytest

import lm
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.text.joining import spaces_between
from lm.text.sentences import split_sentences
from tests.support import output, refusal, results, train, write_lines, zipf_lines

# Each language has four slots of words, what stands between two words, and its full stop.
GRAMMARS = {
    "ar": (["رأى وجد حمل باع", "الولد المعلم الطبيب الفلاح", "الكتاب القلم الخبز الباب", "اليوم أمس صباحا ليلا"], " ", "."),
    "hi": (["आज कल सुबह अभी", "लड़का किसान शिक्षक डॉक्टर", "घर शहर गाँव स्कूल", "गया आया लौटा पहुँचा"], " ", "।"),
    "zh": (["老师 妈妈 医生 我们", "昨天 今天 晚上 周末", "买了 吃了 拿了 看了", "苹果 饺子 蛋糕 面包"], "", "。"),
    "ja": (["先生は 母は 医者は 私は", "昨日 今日 今朝 週末", "りんごを パンを お茶を 魚を", "買った 見た 選んだ 運んだ"], "", "。"),
    "ko": (["선생님이 엄마가 의사가 친구가", "어제 오늘 아침에 주말에", "사과를 빵을 책을 차를", "샀다 보았다 골랐다 옮겼다"], " ", "."),
    "th": (["ครู แม่ หมอ เพื่อน", "ซื้อ กิน ถือ ดู", "ข้าว ขนม ปลา ผลไม้", "วันนี้ เมื่อวาน ตอนเช้า ตอนเย็น"], "", ""),
    "tr": (["İşçi Öğretmen Çiftçi Işıl", "dün bugün sabah akşam", "ışığı ırmağı ipi kitabı", "gördü buldu aldı sattı"], " ", "."),
    "fi": (["Äiti Opettaja Lääkäri Ystävä", "osti näki söi löysi", "leivän omenan kalan kirjan", "eilen tänään illalla yöllä"], " ", "."),
}  # fmt: skip
QUICKLY = ["model.epochs=1", "model.bptt=20", "model.batch_size=8", "data=prose"]


def sentences_in(language, count):
    generator = random.Random(0)
    slots, _, _ = GRAMMARS[language]
    return [[generator.choice(slot.split()) for slot in slots] for _ in range(count)]


def written(words, language):
    _, space, stop = GRAMMARS[language]
    return space.join(words) + stop


def write_prose(path, language):
    sentences = [written(words, language) for words in sentences_in(language, 400)]
    space = "" if language in ("zh", "ja") else " "
    return write_lines(path, (space.join(sentences[first : first + 4]) + "\n" for first in range(0, 400, 4)))


def rows_of(capsys, *words):
    return list(csv.DictReader(io.StringIO(output(capsys, "score", *words)), delimiter="\t"))


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "characters"])
@pytest.mark.parametrize("language", GRAMMARS)
def test_a_language_trains_and_its_words_sum_to_the_written_sentence(language, tokenizer, tmp_path, capsys):
    text = write_prose(tmp_path / "text.txt", language)
    run = train(tmp_path / "run", text, *QUICKLY, f"data.tokenizer={tokenizer}", f"data.language={language}")
    (words,) = sentences_in(language, 1)
    cells = [*words, *GRAMMARS[language][2]]
    rows = rows_of(capsys, run, write_lines(tmp_path / "words.tsv", ["word", *cells]), "--word-column", "word")
    total = sum(float(row["surprisal"]) for row in rows) + float(rows[-1]["eos_surprisal"])
    whole = lm.load(run).score(written(words, language))
    assert total == pytest.approx(sum(word.surprisal for word in whole.words), abs=1e-4)
    assert [row["word"] for row in rows] == cells
    if language == "zh":
        table = write_lines(tmp_path / "gaps.tsv", ["word\tplace\ttext", f"{cells[1]}\t2\t{' '.join(cells)}"])
        (row,) = rows_of(capsys, run, table, "--word-column", "word", "--position", "place", "--text-column", "text")
        assert row["surprisal"] == rows[1]["surprisal"]
    assert all(float(row["surprisal"]) > 0 and row["oov"] == "0" for row in rows)
    assert len(output(capsys, "score", run, "--prose", text).splitlines()) == (100 if language == "th" else 400)


def test_a_model_of_segmented_text_gets_its_spaces(tmp_path, capsys):
    lines = [" ".join(words) for words in sentences_in("zh", 300)]
    options = ["data.tokenizer=characters", "model.optimizer=adamw", "model.lr=0.05", "model.bptt=20"]
    run = train(tmp_path / "run", write_lines(tmp_path / "text.txt", lines), *options)
    rows = rows_of(
        capsys, run, write_lines(tmp_path / "words.tsv", ["word", *lines[0].split()]), "--word-column", "word"
    )
    aligned = rows_of(capsys, run, write_lines(tmp_path / "line.txt", lines[:1]), "--align", "--header")
    assert [float(row["surprisal"]) for row in rows] == pytest.approx([float(row["surprisal"]) for row in aligned[:-1]])


@pytest.mark.parametrize(
    ("language", "cells", "text"),
    [
        ("en", "Milly ran , and ( then ) looked out .", "Milly ran, and (then) looked out."),
        (
            "en",
            """" Do n't , " said the dogs ' vet 's son - twice ...""",
            """"Don't," said the dogs' vet's son - twice...""",
        ),
        ("en", """He said "go home " and ' now ' .""", """He said "go home" and 'now'."""),
        ("de", "Er sagte „ ja “ und » nein « .", "Er sagte „ja“ und »nein«."),
        ("fr", "Il dit : « l' eau , oui ! »", "Il dit : « l'eau, oui ! »"),
        ("es", "¿ Qué ? 5 %", "¿Qué? 5%"),
        ("zh", "我 有 3 个 “ 苹果 ” 。", "我有3个“苹果”。"),
        ("th", "ครู มี 3 คน", "ครูมี 3 คน"),
        ("ko", "친구가 책을 샀다 .", "친구가 책을 샀다."),
        ("hi", "लड़का घर गया ।", "लड़का घर गया।"),
        ("ar", "نعم ، لماذا ؟", "نعم، لماذا؟"),
    ],
)
def test_words_are_joined_as_their_script_writes_them(language, cells, text):
    words = cells.split()
    assert (
        "".join(" " * space + word for space, word in zip(spaces_between(words, language), words, strict=True)) == text
    )


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("de", ["Es öffnet am 4. Mai. ", "Er kauft z. B. Brot bzw. Käse."]),
        ("he", ['הוא שירת בצה"ל שנים. ', "אחר כך למד. ", 'היום הוא בארה"ב.']),
        ("ko", ['그는 "가자. 지금"이라고 했다. ', "우리는 갔다."]),
        ("ur", ["وہ گھر گیا۔ ", "ہم آئے۔"]),
        ("km", ["ខ្ញុំទៅផ្ទះ។ ", "គាត់មក។"]),
        ("am", ["ልጁ መጣ። ", "እኛ ሄድን።"]),
    ],
)
def test_a_sentence_ends_where_its_language_ends_it(language, sentences):
    assert split_sentences("".join(sentences), language, 3) == sentences


def test_the_commands_follow_the_language_that_is_named(run, tmp_path, capsys):
    text = write_lines(tmp_path / "de.txt", ["Es öffnet am 4. Mai wieder. Wir kommen am 12. Juni."])
    assert len(output(capsys, "score", run, text, "--prose", "--language", "de").splitlines()) == 2
    assert "is not the code of a language" in refusal("score", run, text, "--language", "German")


@pytest.mark.parametrize(("language", "alike"), [("tr", [True, True]), ("en", [True, False])])
def test_turkish_capitals_fold_to_their_own_letters(language, alike, tmp_path):
    text = write_prose(tmp_path / "text.txt", "tr")
    model = lm.load(train(tmp_path / "run", text, *QUICKLY, "data.lowercase=true", f"data.language={language}"))
    assert [model.ids(upper) == model.ids(lower) for upper, lower in [("İpi", "ipi"), ("Irmağı", "ırmağı")]] == alike


def in_script(text, first_letter):
    return text.translate(
        {ord(letter): ord(first_letter) + number for number, letter in enumerate(string.ascii_lowercase)}
    )


def lettered_lines(seed):
    """Lines of any length in small letters, of which some recur, whole or in part."""
    generator = random.Random(seed)
    lines = [line.translate(str.maketrans("0123456789", "abcdefghij")) for line in zipf_lines(300)]
    lines = [" ".join(line.split()[: generator.randint(1, 12)]) for line in lines]
    copies = [f"{generator.choice(lines)} {generator.choice(['', 'too'])}".strip() for _ in range(100)]
    return generator.sample(lines + copies, 400)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_split", [False, True])
def test_a_script_changes_neither_the_split_nor_the_overlap(seed, is_split, tmp_path):
    lines = lettered_lines(seed)
    parts = {"train": lines[:300], "valid": lines[300:350], "test": lines[350:]} if is_split else {"all": lines}
    found = []
    for first_letter in "aаक":
        for name, part in parts.items():
            write_lines(tmp_path / first_letter / f"{name}.txt", (in_script(line, first_letter) for line in part))
        corpus = load_corpus(DataConfig(name="text", path=str(tmp_path / first_letter)))
        found.append(([ids.tolist() for ids in corpus.ids.values()], corpus.overlap))
    assert found[0] == found[1] == found[2]


def test_a_script_does_not_change_the_perplexity(tmp_path):
    texts = [
        write_lines(tmp_path / f"{first}.txt", (in_script(line, first) for line in lettered_lines(0))) for first in "aक"
    ]
    first, second = (results(train(path.with_suffix(""), path, "model.epochs=1", "model.bptt=20")) for path in texts)
    assert first["test_ppl"] == second["test_ppl"]


def test_short_lines_that_training_has_count_as_overlap(tmp_path):
    lines = [" ".join(f"{number:b}") + " = 0" for number in range(300)]
    write_lines(tmp_path / "train.txt", lines[:287])
    for split in ("valid", "test"):
        write_lines(tmp_path / f"{split}.txt", lines)
    assert load_corpus(DataConfig(name="text", path=str(tmp_path))).overlap["test"] == pytest.approx(0.95, abs=0.01)
