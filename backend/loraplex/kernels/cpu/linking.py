"""Makes machine code only of whole kernels.

Numba optimises each routine and makes machine code of it, and does both again inside every caller.
That was over half of a first start. This leans on Numba's insides, so only the process that fills
the cache uses it: if that fails, the kernels are compiled in the usual way.
"""

from typing import Any

from numba.core import codegen, compiler


class _LinkedOnly(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class RoutineCompiler(compiler.Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context = self.state.targetctx = self.state.targetctx.subtarget()
        self.state.library = _LinkedOnly(context.codegen(), "routine")
        # Nothing calls the entry point. Numba wants a distinct builtin, to look the routine up by.
        context.get_executable = lambda *_: [].clear
