"""A torch that has renamed a private API gives an error that names it."""

import ast
import re

import torch
from support import ROOT, needs_lazy_tensors, python, save


@needs_lazy_tensors
def test_a_missing_function_is_named(tmp_path):
    script = f"""
import torch, lazyload
del torch._C._swap_tensor_impl
try:
    lazyload.lazy_state_dict({str(save({"w": torch.ones(2)}, tmp_path / "a.pt"))!r})["w"].sqrt_()
except lazyload.CheckpointError as error:
    print(error)"""
    assert "needs torch._C._swap_tensor_impl, which torch" in python("-c", script).stdout


def names_in(tree):
    """As attributes, in imports, and as the text in `getattr(x, "name")` or `x.get("name")`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and re.search("attr'|'get'", ast.dump(node.func)):
            yield from (arg.value for arg in node.args if isinstance(arg, ast.Constant))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                yield from f"{getattr(node, 'module', '')}.{alias.name}".split(".")


@needs_lazy_tensors
def test_no_other_module_names_a_private_api_of_torch():
    module, package = torch.nn.Linear(1, 1), ROOT / "lazyload"
    owners = [torch, torch._C, torch.Tensor, torch.UntypedStorage, torch.utils, torch.serialization]
    owners += [module, torch.optim.SGD(module.parameters(), 0.1), torch.ops.aten.add.Tensor]
    owners += [torch.distributed, torch.distributed.distributed_c10d]
    private = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    private |= {"_local_tensor", "_spec", "_pytree"}
    # formats/ knows such names only as text in files.
    paths = [path for path in package.rglob("*.py") if package / "formats" not in path.parents]
    found = {}
    for path in paths:
        text = path.read_text()
        own = re.findall(r"(?:self\.|def )(\w+)", text)
        if names := private.intersection(names_in(ast.parse(text))).difference(own):
            found[str(path.relative_to(package))] = names - {"_native"}
    assert "_local_tensor" in found.pop("runtime/torch_private.py")
    assert {path: names for path, names in found.items() if names} == {}
