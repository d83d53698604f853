"""The names of the files that make up an adapter."""

CONFIG_FILE = "adapter_config.json"
# In order of preference. The last is mlx-lm's.
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
# The one named template that transformers picks by itself, when a request has tools.
TOOLS_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_FILES = ("chat_template.json", "preprocessor_config.json", "processor_config.json")
TEXT_FILES = (
    TOOLS_TEMPLATE,
    "added_tokens.json",
    "chat_template.jinja",
    *PROCESSOR_FILES,
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# Trained weights that PEFT never reads: LLaVA's, LongLoRA's and vLLM's.
UNREAD_FILES = (
    "mm_projector.bin",
    "new_embeddings.bin",
    "new_embeddings.safetensors",
    "non_lora_trainables.bin",
    "trainable_params.bin",
)
# What sentence-transformers saves beside an adapter, and the config with a classifier's labels.
EMBEDDER_FILE = "config_sentence_transformers.json"
HEAD_FILES = (
    *("config.json", EMBEDDER_FILE, "modules.json", "sentence_bert_config.json"),
    "1_Pooling/config.json",
    *(f"{n}_Dense/{name}" for n in (2, 3, 4) for name in ("config.json", "model.safetensors")),
)
ADAPTER_FILES = (CONFIG_FILE, *WEIGHTS_FILES, *TEXT_FILES, *UNREAD_FILES, *HEAD_FILES)
# The folders in a folder of this name are written whole, and never change.
SEALED = ".sealed"
