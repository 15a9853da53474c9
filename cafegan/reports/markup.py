"""The pages' templates, in which every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_templates = Environment(
    loader=PackageLoader("cafegan.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.policies["json.dumps_kwargs"] = {"sort_keys": True, "separators": (",", ":")}


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)
