"""Knowledge-graph embeddings whose entity table is sharded over the replicas: from triples to answers."""

from pag_ipu.kge.files import DataError
from pag_ipu.kge.graph import Graph
from pag_ipu.kge.model import Model, load
from pag_ipu.kge.planning import plan
from pag_ipu.kge.reading import read_graph, read_queries
from pag_ipu.kge.recipe import Recipe
from pag_ipu.kge.runs import train
from pag_ipu.kge.scorers import Scorer
from pag_ipu.kge.training import Training

__all__ = [
    "DataError",
    "Graph",
    "Model",
    "Recipe",
    "Scorer",
    "Training",
    "load",
    "plan",
    "read_graph",
    "read_queries",
    "train",
]
