from ortserve.app.formats.entry import Listing
from ortserve.app.inference.directory import Directory
from ortserve.app.inference.tally import Accounts


def test_an_error_is_counted_under_a_failed_models_name_and_never_under_an_unknown_one():
    directory, accounts = Directory(lambda served: None), Accounts()
    directory.commit(1, Listing("broken", problem="its file is cut short"), [])
    for name in ("broken", "unheard of"):
        accounts.record_error(None, directory.absence(name, None))
    assert [(e.model, e.status) for e in accounts.take_errors()] == [("broken", 503), ("", 404)]
