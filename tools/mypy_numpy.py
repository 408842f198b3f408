"""A mypy plugin that merges NumPy's long lists of overloads.

NumPy has an overload for each combination of shapes and dtypes: 63 for indexing alone. mypy infers
every argument again for each overload, and tries them all if a dtype is Any, so the time for an
expression such as `a[b[c]]` grows exponentially with its depth. The library's annotations give
NumPy no shapes or dtypes, so the merged signatures drop those, and keep parameter names, parameter
types and any common return type.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from mypy.erasetype import erase_type, erase_typevars
from mypy.nodes import MypyFile, OverloadedFuncDef, SymbolTable, TypeInfo
from mypy.plugin import FunctionContext, Plugin
from mypy.types import (
    AnyType,
    CallableType,
    Instance,
    Overloaded,
    Type,
    TypeOfAny,
    TypeVarType,
    UninhabitedType,
    UnionType,
    flatten_nested_unions,
)

_MAX_OVERLOADS = 4  # shorter lists stay as they are
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_OPERATORS = *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "lt", "le", "gt", "ge"
_SCALAR_TYPES = {"numpy.float32", "numpy.float64", "numpy.int32", "numpy.int64"}
_ANY = AnyType(TypeOfAny.special_form)


class NumpyOverloadsPlugin(Plugin):
    """Rewrites NumPy's definitions once, after their analysis and before calls to them."""

    _is_merged = False

    def set_modules(self, modules: dict[str, MypyFile]) -> None:
        super().set_modules(modules)
        self._loaded_modules = modules

    def get_function_signature_hook(self, fullname: str) -> None:
        # A signature hook cannot shorten a list of overloads, so this one only triggers the merge.
        if self._is_merged or not self.lookup_fully_qualified("numpy.ndarray"):
            return
        self._is_merged = True
        for name, module in list(self._loaded_modules.items()):
            if name.partition(".")[0] == "numpy":
                _merge_definitions(module.names, name)
        self._restore_array_return_types()

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        """Calling a scalar type also casts arrays, so its result is not known to be a scalar."""
        return (lambda _: _ANY) if fullname in _SCALAR_TYPES else None

    def _restore_array_return_types(self) -> None:
        """Elementwise operators give arrays, and so does indexing by anything but integers."""
        instance_fn = self._build_instance
        array = instance_fn("numpy.ndarray", _ANY, _ANY)
        integer = UnionType([instance_fn("builtins.int"), instance_fn("numpy.integer", _ANY)])
        scalar_key = UnionType([integer, instance_fn("builtins.tuple", integer)])
        method = array.type.names["__getitem__"].node
        merged_signature = method.type.items[-1]
        scalar_signature = merged_signature.copy_modified(
            arg_types=[array, scalar_key], ret_type=_ANY
        )
        method.type = Overloaded([scalar_signature, merged_signature.copy_modified(ret_type=array)])

        # A JAX array is not among the operands, so that its own reflected operator applies.
        scalars = instance_fn("builtins.complex"), instance_fn("numpy.generic", _ANY)
        operand = UnionType([array, *scalars, instance_fn("typing.Sequence", _ANY)])
        for name in _OPERATORS:
            method = array.type.names[f"__{name}__"].node
            merged_signature = method.type.items[-1]
            parameter_types = [array, operand, *merged_signature.arg_types[2:]]
            signature = merged_signature.copy_modified(arg_types=parameter_types, ret_type=array)
            method.type = Overloaded([signature])

    def _build_instance(self, fullname: str, *arguments: Type) -> Instance:
        return Instance(self.lookup_fully_qualified(fullname).node, arguments)


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls."""
    return NumpyOverloadsPlugin


def _merge_definitions(symbols: SymbolTable, namespace: str) -> None:
    for name, symbol in symbols.items():
        node = symbol.node
        if node is None or node.fullname != f"{namespace}.{name}":  # an import
            continue
        if isinstance(node, TypeInfo):
            _merge_definitions(node.names, node.fullname)
            node.type_object_type = None  # the constructor's signature, which mypy caches
        is_overloaded = isinstance(node, OverloadedFuncDef) and isinstance(node.type, Overloaded)
        if is_overloaded and len(node.type.items) > _MAX_OVERLOADS:
            node.type = _merge_overloads(node.type.items)


def _merge_overloads(overloads: list[CallableType]) -> Overloaded:
    """Return one signature for each distinct list of parameters."""
    return_type = _find_common_type(overload.ret_type for overload in overloads)
    groups = defaultdict(list)
    for overload in map(CallableType.with_unpacked_kwargs, overloads):
        groups[*overload.arg_names, *overload.arg_kinds].append(overload)
    signatures = []
    for group in groups.values():
        alternatives = zip(*(overload.arg_types for overload in group), strict=True)
        parameter_types = list(map(_build_union, alternatives))
        signatures.append(
            group[0].copy_modified(arg_types=parameter_types, ret_type=return_type, variables=[])
        )
    return Overloaded(signatures)


def _build_union(types: Iterable[Type]) -> Type:
    members = flatten_nested_unions([erase_typevars(member) for member in types])
    erased_members = dict.fromkeys(map(erase_type, members))
    if any(isinstance(member, AnyType) for member in erased_members):
        return _ANY
    return UnionType.make_union(list(erased_members))


def _find_common_type(types: Iterable[Type]) -> Type:
    """Return the class that all `types` share, or else Any."""
    classes = set()
    for member in types:
        bound = member.upper_bound if isinstance(member, TypeVarType) else member
        erased_type = erase_type(bound)
        if not isinstance(erased_type, UninhabitedType):
            classes.add(erased_type)
    return classes.pop() if len(classes) == 1 else _ANY
