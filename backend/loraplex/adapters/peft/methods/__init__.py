"""PEFT's methods. Each turns its tensors into deltas, gains, shifts or virtual tokens."""

from loraplex.adapters.peft.methods.derived import Deft, Hra, Peanut
from loraplex.adapters.peft.methods.factored import AdaLora, DeLora, GraLora, LoHa, Miss, Paca
from loraplex.adapters.peft.methods.interface import Method
from loraplex.adapters.peft.methods.lora import Lora
from loraplex.adapters.peft.methods.shared import Pvera, TinyLora, VbLora, Vera
from loraplex.adapters.peft.methods.vectors import Beft, Ia3, NormTuning, TrainableTokens
from loraplex.adapters.peft.methods.virtual import PrefixTuning, PromptTuning

METHODS: dict[str, type[Method]] = {  # by peft_type
    "LORA": Lora,
    "ADALORA": AdaLora,
    "BEFT": Beft,
    "CARTRIDGE": PrefixTuning,
    "DEFT": Deft,
    "DELORA": DeLora,
    "GRALORA": GraLora,
    "HRA": Hra,
    "IA3": Ia3,
    "LN_TUNING": NormTuning,
    "LOHA": LoHa,
    "MISS": Miss,
    "P_TUNING": PromptTuning,
    "PACA": Paca,
    "PEANUT": Peanut,
    "PREFIX_TUNING": PrefixTuning,
    "PROMPT_TUNING": PromptTuning,
    "PVERA": Pvera,
    "TINYLORA": TinyLora,
    "TRAINABLE_TOKENS": TrainableTokens,
    "VBLORA": VbLora,
    "VERA": Vera,
}

# Why each of PEFT's other methods is refused, and whether a merged model would equal it.
_FULL_RANK = ("its change to a matrix is not low rank", True)
_REDRAWN = ("PEFT rebuilds part of it from random draws or a factorisation that may differ", True)
_ROUTED = ("it computes more than fixed matrices can", False)
UNSERVED = {
    **dict.fromkeys(("BOFT", "C3A", "FOURIERFT", "FROD", "GLORA", "HIRA", "LOKR"), _FULL_RANK),
    **dict.fromkeys(("OFT", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "WAVEFT"), _FULL_RANK),
    **dict.fromkeys(("ADAMSS", "OSF", "PSOFT", "UNILORA"), _REDRAWN),
    **dict.fromkeys(("ADAPTION_PROMPT", "LILY", "SHADOW", "XLORA"), _ROUTED),
    **dict.fromkeys(
        ("CPT", "MULTITASK_PROMPT_TUNING", "POLY"), ("it needs more inputs than a prompt", False)
    ),
}
