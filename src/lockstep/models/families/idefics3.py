"""SmolVLM: a Llama that reads images."""

from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.families.llama import llama
from lockstep.models.family import Family, text_model_of
from lockstep.models.vision.siglip import smolvlm


def idefics3(config: Config) -> Graph:
    graph = text_model_of(llama, "llama", is_tied=False)(config)
    return replace(graph, renames=(("model.", "model.text_model."),))


FAMILIES = [Family("idefics3", idefics3, vision=smolvlm)]
