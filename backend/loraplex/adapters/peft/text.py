"""An adapter's own tokenizer, image processor, chat template and generation config."""

import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from loraplex.adapters.peft.files import content_digest
from loraplex.registry.files import PROCESSOR_FILES, TEXT_FILES, TOOLS_TEMPLATE
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.parsing import parse_object
from loraplex.text.tokenizer import VOCABULARY_FILES, TextRules, Tokenizer

_GENERATION, _SETTINGS, _TEMPLATE = (
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_OLD_TEMPLATE, _IMAGE_SETTINGS, _PROCESSOR_SETTINGS = PROCESSOR_FILES
_MAY_HOLD_TEMPLATE = {_SETTINGS, _TEMPLATE, _OLD_TEMPLATE}
# Digests of files that turned out to be the base's tokenizer, which never leaves by itself.
_MAX_BASE_DIGESTS = 4096


class TextReader:
    """Trainers copy the base's tokenizer into every adapter, so equal ones are loaded once.

    Safe to call from any thread. A tokenizer lives only as long as an adapter holds it, and
    loading one holds up only the readers of the same files.
    """

    def __init__(self, base_folder: Path, base: TextRules) -> None:
        self._folder = base_folder
        self.base = base
        self._lock = threading.Lock()  # for the tables, and never held while loading
        self._loading: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._by_files: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()
        self._by_behaviour: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()
        self._base_digests: deque[str] = deque()

    def read(self, files: Mapping[str, bytes]) -> TextRules:
        """The base's own object, if the files change nothing."""
        unused = () if self.base.tokenizer.processor else PROCESSOR_FILES
        rules, files = self.base, {name: x for name, x in files.items() if name not in unused}
        if (generation := files.pop(_GENERATION, None)) is not None:
            rules = rules.updated(parse_object(generation, _GENERATION))
        # Alone, files such as added_tokens.json are leftovers that transformers could not load.
        if files.keys() - {"added_tokens.json", "merges.txt", TOOLS_TEMPLATE}:
            rules = replace(rules, tokenizer=self._find_or_load(files))
        return self.base if rules == self.base else rules

    def _find_or_load(self, files: Mapping[str, bytes]) -> Tokenizer:
        key, base = content_digest(files), self.base.tokenizer
        with self._lock:
            loading = self._loading.setdefault(key, threading.Lock())
        with loading:
            if known := self._by_files.get(key):
                return known
            loaded = self._load(files)
            fingerprint = loaded.fingerprint
            tokenizer = base if fingerprint == base.fingerprint else loaded
            with self._lock:
                tokenizer = self._by_files[key] = self._by_behaviour.setdefault(
                    fingerprint, tokenizer
                )
                if tokenizer is base:
                    self._base_digests.append(key)
                if len(self._base_digests) > _MAX_BASE_DIGESTS:
                    del self._by_files[self._base_digests.popleft()]
            return tokenizer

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
            left_out.add("special_tokens_map.json")
        if files.keys() & _MAY_HOLD_TEMPLATE:
            left_out |= {_TEMPLATE, _OLD_TEMPLATE, TOOLS_TEMPLATE}
        if _IMAGE_SETTINGS in files:  # which a copy inside the base's processor would override
            left_out.add(_PROCESSOR_SETTINGS)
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
        # Saving only a processor's tokenizer copies a template that the processor never used.
        unused = (
            base.processor
            and files.keys().isdisjoint(PROCESSOR_FILES)
            and tokenizer.chat_template == base.text_template
        )
        # The base's template may be the operator's, which the base's files do not hold.
        if unused or not tokenizer.chat_template or not files.keys() & _MAY_HOLD_TEMPLATE:
            tokenizer.set_template(base.chat_template)
        tokenizer.share_vocabulary(base)
        return tokenizer
