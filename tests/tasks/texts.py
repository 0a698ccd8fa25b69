"""The texts whose original vectors and scores are stored in references.npz."""

from pathlib import Path

REFERENCES = Path(__file__).with_name("references.npz")

_PARAGRAPH = (
    "The harbour froze in December, so the ferry stayed at its mooring and the post came over the "
    "ice by sledge. By March the children had worn a path to the lighthouse. "
)

TEXTS = [
    "a",
    "",
    "  spaces\tand\r\nline ends  ",
    "The quick brown fox jumps over the lazy dog.",
    "The quick brown fox jumps over the lazy old dog.",
    "Größere Städte, naïve cafés et l'œuvre d'Éloïse",
    "Cafe\u0301 with a combining accent, a\u00a0hard space and a soft\u00adhyphen",
    "Быстрая рыжая лиса прыгает через ленивую собаку",
    "Η γρήγορη αλεπού ΟΔΟΣ",
    "敏捷的棕色狐狸跳过了懒狗。素早い狐がのろまな犬を飛び越える。",
    "빠른 갈색 여우가 게으른 개를 뛰어넘는다",
    "الثعلب البني السريع يقفز فوق الكلب الكسول",
    "तेज़ भूरी लोमड़ी आलसी कुत्ते के ऊपर कूदती है",
    "Launch 🚀 day 👩‍🚀, \x00 a null and \ufeff a mark",
    "def area(r): return 3.14159 * r ** 2  # [SEP] [MASK] <b>",
    "x" * 300,
    *(_PARAGRAPH * count for count in (1, 2, 5, 9, 14, 40)),
]

QUERY = "How did the mail reach the island in winter?"
DOCUMENTS = [
    "Bread needs flour, water, salt and time.",
    _PARAGRAPH,
    "",
    "In winter, letters reached the island by sledge across the frozen sound.",
    "Зимой почту возили на остров по льду.",
    "The island has a post office and two shops.",
    _PARAGRAPH * 30,
]
# Both texts of a pair are cut when each is past half of the limit.
LONG_QUERY = QUERY * 40
