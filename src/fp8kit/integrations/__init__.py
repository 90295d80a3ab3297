"""What fp8kit knows of other libraries. Importing this adds their records, but none of them."""

from fp8kit.integrations import accelerate, patching
from fp8kit.integrations.diffusers import library as diffusers_library
from fp8kit.integrations.peft import library as peft_library
from fp8kit.integrations.sentence_transformers import library as embeddings_library
from fp8kit.integrations.transformers import library as transformers_library
from fp8kit.models.libraries import LIBRARIES

INTEGRATIONS = (accelerate, diffusers_library, peft_library, transformers_library)

for _each in INTEGRATIONS:
    LIBRARIES.append(_each.LIBRARY)
    patching.patch_when_used(_each.IMPORTED_WITH, _each.patch)
for _path, _patch in diffusers_library.PATCHES.items():
    patching.patch_when_used(_path, _patch)
LIBRARIES.append(embeddings_library.LIBRARY)  # it needs no patch
