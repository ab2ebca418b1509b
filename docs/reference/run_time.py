"""Makes the API reference show the docstrings and signatures that `help()` shows, which are completed at import."""

import inspect
import pkgutil

import griffe

import tf_optim
from tf_optim.arguments import docstrings


class RunTime(griffe.Extension):
    """Replaces what Griffe has read from the source by what the imported package has."""

    def on_class(self, *, cls, **kwargs):
        real = _imported(cls)
        _replace_docstring(cls, real)
        if real is tf_optim.Optimizer:
            _replace_constructor(cls, docstrings.full_signature(real))
        elif real is tf_optim.rule.Settings:  # Python has no signature for a `SimpleNamespace`
            _replace_constructor(cls, inspect.signature(lambda **kwargs: None))
        elif docstrings.entries(real.__doc__):
            _replace_constructor(cls, inspect.signature(real))

    def on_function(self, *, func, **kwargs):
        if func.parent.is_module:
            _replace_docstring(func, _imported(func))


def _imported(obj):
    return pkgutil.resolve_name(f"{obj.module.path}:{obj.path.removeprefix(obj.module.path + '.')}")


def _replace_docstring(obj, real):
    if obj.docstring:
        obj.docstring.value = inspect.cleandoc(real.__doc__)


def _replace_constructor(cls, signature):
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for parameter in signature.parameters.values():
        kind = griffe.ParameterKind[parameter.kind.name.lower()]
        parameters.append(
            griffe.Parameter(parameter.name, annotation=_annotation(parameter), kind=kind, default=_default(parameter))
        )
    cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))


def _annotation(parameter):
    annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    return annotation if isinstance(annotation, str) else None


def _default(parameter):
    """As source text. `...` stands for a function or a factory."""
    if parameter.default is parameter.empty:
        return {parameter.VAR_POSITIONAL: "()", parameter.VAR_KEYWORD: "{}"}.get(parameter.kind)
    return "..." if repr(parameter.default).startswith("<") else repr(parameter.default)
