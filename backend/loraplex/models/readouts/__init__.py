"""What a prompt's hidden states become, when a request wants no text: classes, or an embedding."""

from collections.abc import Mapping

from loraplex.models.readouts.classifier import Classifier
from loraplex.models.readouts.embedder import Embedder

Readout = Classifier | Embedder
# By task: "generate", which has no readout, "classify" or "embed".
Tasks = Mapping[str, Readout | None]
