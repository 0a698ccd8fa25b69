"""What the routes that name their model in the body have in common."""

from ortserve.app.errors import Invalid, NotFound, TooLarge
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.scanning import has_more_characters

MAX_TEXTS = 2048
# This bounds the time that one request can take.
MAX_CHARACTERS = 16_000_000


def check_size(field: str, texts: int, characters: int) -> None:
    if texts > MAX_TEXTS:
        raise Invalid(f"{field} holds {texts} texts, and one request may hold {MAX_TEXTS}")
    if characters > MAX_CHARACTERS:
        raise TooLarge(
            f"the request has {characters} characters to tokenise, and the limit is "
            f"{MAX_CHARACTERS}"
        )


async def check_characters(body: bytes | memoryview) -> None:
    """Refuses JSON that is far past the limit, before it is decoded."""
    # Its keys and other fields are counted too.
    if await has_more_characters(body, MAX_CHARACTERS + 4_000_000):
        raise TooLarge(
            f"the request has too many characters to tokenise, and the limit is {MAX_CHARACTERS}"
        )


def choose_model(call: Call, task: str, asked: str | None, *alike: str) -> Model:
    """The model that a body names, by its served name or its hub id, or else the only one.

    An unknown name is never answered by another model, whose numbers would pass for its own.
    The tasks that are `alike` answer this route too.
    """
    if asked and (model := call.inference.get(asked)) and model.entry.task in (task, *alike):
        return call.model(asked)
    tasks = call.inference.directory.tasks()
    names = [name for name, its in tasks.items() if its in (task, *alike)]
    if not asked and len(names) == 1:
        return call.model(names[0])
    served = f"served for {task}: {', '.join(names)}" if names else f"no {task} model is served"
    if not asked:
        raise Invalid(f"model is required; {served}")
    last_part = asked.rpartition("/")[2]
    for name in (asked, last_part):
        if name in names:
            return call.model(name)
    if last_part in tasks:
        raise Invalid(f"model {last_part!r} does not do {task}; {served}")
    try:
        # A model that is still loading is Unavailable, which tells the client to retry.
        return call.model(last_part)
    except NotFound:
        raise NotFound(f"there is no model {asked[:200]!r}; {served}") from None
