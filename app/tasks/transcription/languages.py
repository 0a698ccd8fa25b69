"""Whisper's languages, as clients and as saved settings name them."""

import re

# A fine-tuned model's settings usually name its language in English.
_NAMES = """
    af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian
    bg=bulgarian bn=bengali bo=tibetan br=breton bs=bosnian ca=catalan/valencian cs=czech
    cy=welsh da=danish de=german el=greek en=english es=spanish/castilian et=estonian eu=basque
    fa=persian fi=finnish fo=faroese fr=french gl=galician gu=gujarati ha=hausa haw=hawaiian
    he=hebrew hi=hindi hr=croatian ht=haitian_creole/haitian hu=hungarian hy=armenian
    id=indonesian is=icelandic it=italian ja=japanese jw=javanese ka=georgian kk=kazakh km=khmer
    kn=kannada ko=korean la=latin lb=luxembourgish/letzeburgesch ln=lingala lo=lao lt=lithuanian
    lv=latvian mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay
    mt=maltese my=myanmar/burmese ne=nepali nl=dutch/flemish nn=nynorsk no=norwegian oc=occitan
    pa=punjabi/panjabi pl=polish ps=pashto/pushto pt=portuguese ro=romanian/moldavian/moldovan
    ru=russian sa=sanskrit sd=sindhi si=sinhala/sinhalese sk=slovak sl=slovenian sn=shona
    so=somali sq=albanian sr=serbian su=sundanese sv=swedish sw=swahili ta=tamil te=telugu
    tg=tajik th=thai tk=turkmen tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu uz=uzbek
    vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese/mandarin
"""
_BY_NAME = {
    name.replace("_", " "): code
    for code, names in (entry.split("=") for entry in _NAMES.split())
    for name in names.split("/")
}
# ISO 639-1 codes that Whisper spells otherwise.
_OWN_CODES = {"jv": "jw", "nb": "no"}
# Their words are not set apart by spaces.
UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")


def code_of_tag(tag: str) -> str:
    """From a code that may name a region too, such as de-AT."""
    code = re.split("[-_]", tag.lower())[0]
    return _OWN_CODES.get(code, code)


def code_of_saved(language: str) -> str:
    """From a name, a code or a token."""
    return _BY_NAME.get(language.lower()) or code_of_tag(language.strip("<|>"))
