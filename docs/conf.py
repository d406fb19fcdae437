"""Sphinx's settings for `make docs`."""

import inspect
import re

import graphdl

project, release = "graphdl", graphdl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["README.md"]  # index.rst includes it
html_theme, html_title, html_show_copyright = "furo", f"graphdl {release}", False
html_static_path = html_css_files = ["style.css"]
smartquotes_action = "D"  # dashes only, since many quoted words are strings to type

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4

add_module_names = False
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

# A name in backticks links to its object. One that is spelled out in full, as `gd.grad` is, must exist.
default_role = "py:obj"
nitpicky = True
nitpick_ignore_regex = [("py:obj", r"(?!(gd|nn|optim|graphdl)\.[\w.]+$)(?s:.*)"), ("py:(class|exc)", ".*")]


def resolve_short_name(app, env, node, content):
    """Docstrings write gd.grad and nn.Linear for graphdl.grad and graphdl.nn.Linear."""
    if node.get("refdomain") != "py" or not node["reftarget"].startswith(("gd.", "nn.", "optim.")):
        return None
    name = "graphdl." + node["reftarget"].removeprefix("gd.")
    return env.domains["py"].resolve_xref(env, node["refdoc"], app.builder, "obj", name, node, content)


def show_constructor(app, what, name, obj, options, signature, returns):
    """Sphinx would show the signature of Module.__new__, which takes anything."""
    if what != "class" or not inspect.isfunction(obj.__init__):
        return None
    _, *parameters = inspect.signature(obj.__init__).parameters.values()
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters])), None


def skip_member(app, what, name, obj, skip, options):
    """Other libraries' manuals explain what estimators inherit from them. A plain forward has nothing to explain."""
    is_foreign = (getattr(obj, "__module__", None) or "").startswith(("sklearn.", "river."))
    return True if is_foreign or (name == "forward" and not obj.__doc__) else None


def escape_fitted_names(app, what, name, obj, options, lines):
    """To reStructuredText, the n_features_in_ of a shape would be a link."""
    for i, line in enumerate(lines):
        if line.lstrip().startswith(">>>"):
            return
        lines[i] = re.sub(r"(`+[^`]*`+)|(?<=[a-z])_\b", lambda match: match[1] or r"\_", line)


def setup(app):
    app.connect("missing-reference", resolve_short_name)
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", escape_fitted_names, priority=600)  # after napoleon
