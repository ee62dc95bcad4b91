"""Reads a class's own annotations, which Python 3.14 evaluates only on request (PEP 649)."""

import sys
from collections.abc import Mapping
from typing import Any, ForwardRef

if sys.version_info >= (3, 14):
    import annotationlib


def annotations_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the annotations of a class body, or of `vars(cls)`. A name that is not yet defined is a ForwardRef."""
    if sys.version_info >= (3, 14) and "__annotations__" not in namespace:
        annotate = annotationlib.get_annotate_from_class_namespace(namespace)
        if annotate:
            return dict(annotationlib.call_annotate_function(annotate, annotationlib.Format.FORWARDREF))
        return dict(namespace.get("__annotations_cache__", {}))  # they were assigned after the class was made
    return dict(namespace.get("__annotations__", {}))


def replace_annotations(namespace: dict[str, Any], annotations: dict[str, Any]) -> None:
    """Give a class body these annotations, in place of those that were written in it."""
    namespace.pop("__annotate_func__", None)
    namespace["__annotations__"] = annotations


def evaluate_annotation(annotation: Any, module: dict[str, Any], local: Mapping[str, Any] | None) -> Any:
    """Evaluate a quoted or deferred annotation. Leave it as it is if it names something not yet defined."""
    try:
        if sys.version_info >= (3, 14) and isinstance(annotation, ForwardRef):
            return annotation.evaluate()
        return eval(annotation, module, local) if isinstance(annotation, str) else annotation
    except (NameError, AttributeError, TypeError):
        return annotation
