"""An adapter's own tokenizer, chat template and generation config."""

import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from loraplex.adapters.files import TEXT_FILES, TOOLS_TEMPLATE, content_digest
from loraplex.errors import InvalidArgumentError
from loraplex.models.tokenizer import VOCABULARY_FILES, TextRules, Tokenizer
from loraplex.parsing import parse_object

_GENERATION, _SETTINGS, _TEMPLATE = (
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


class TextReader:
    """Trainers copy the base's tokenizer into every adapter, so equal ones are loaded once."""

    def __init__(self, base_folder: Path, base: TextRules) -> None:
        self._folder = base_folder
        self.base = base
        self._lock = threading.Lock()
        self._by_files: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()

    def read(self, files: Mapping[str, bytes]) -> TextRules:
        """The base's own object, if the files change nothing."""
        rules, files = self.base, dict(files)
        if (generation := files.pop(_GENERATION, None)) is not None:
            rules = rules.updated(parse_object(generation, _GENERATION))
        # Alone, files such as added_tokens.json are leftovers that transformers could not load.
        if files.keys() & {*VOCABULARY_FILES, _SETTINGS, _TEMPLATE, "special_tokens_map.json"}:
            key = content_digest(files)
            with self._lock:
                tokenizer = self._by_files.get(key) or self._load(files)
                self._by_files[key] = tokenizer
            rules = replace(rules, tokenizer=tokenizer)
        return self.base if rules == self.base else rules

    @cached_property
    def _base_files(self) -> dict[str, Path]:
        paths = {name: self._folder / name for name in (*TEXT_FILES, "config.json")}
        return {name: path.absolute() for name, path in paths.items() if path.exists()}

    def _load(self, files: Mapping[str, bytes]) -> Tokenizer:
        """From the bytes that were digested, with the base's files for what they lack."""
        left_out = {*files, _GENERATION}
        if files.keys() & set(VOCABULARY_FILES):
            left_out |= {*VOCABULARY_FILES, "merges.txt", "added_tokens.json"}
        if _SETTINGS in files:  # which may hold a template and special tokens itself
            left_out |= {_TEMPLATE, "special_tokens_map.json"}
        if files.keys() & {_SETTINGS, _TEMPLATE}:
            left_out.add(TOOLS_TEMPLATE)
        with tempfile.TemporaryDirectory(prefix="loraplex-") as scratch:
            Path(scratch, TOOLS_TEMPLATE).parent.mkdir()
            for name, data in files.items():
                Path(scratch, name).write_bytes(data.removeprefix(b"\xef\xbb\xbf"))
            for name in self._base_files.keys() - left_out:
                Path(scratch, name).symlink_to(self._base_files[name])
            try:
                tokenizer = Tokenizer(Path(scratch))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"{error}. Save its tokenizer again, or delete those files to use the base's"
                ) from None
        base = self.base.tokenizer
        # The base's template may be the operator's, which the base's files do not hold.
        if not tokenizer.chat_template or not files.keys() & {_SETTINGS, _TEMPLATE}:
            tokenizer.set_template(base.chat_template)
        return base if tokenizer.fingerprint == base.fingerprint else tokenizer
