import pytest

from lockstep import OptionError
from lockstep.server.settings import ServerSettings
from support.serving import serve


def test_each_name_is_listed_and_answered_as_the_first(tiny_model):
    with serve(tiny_model("llama"), served_model_name=["one", "org/two", "one"]) as server:
        assert [x["id"] for x in server.get("/v1/models").json()["data"]] == ["one", "org/two"]
        assert server.get("/v1/models/org/two").json()["id"] == "org/two"
        one, two, three = (
            server.post("/v1/completions", model=name, prompt="A", max_tokens=2, seed=1).json()
            for name in ("one", "org/two", "three")
        )
    assert (two["model"], two["choices"]) == ("one", one["choices"])
    assert "has the model 'one' or 'org/two'" in three["error"]["message"]


def test_an_empty_name_is_refused():
    with pytest.raises(OptionError, match="served_model_name must not be empty"):
        ServerSettings.parse({"served_model_name": ["one", ""]})
