"""A Griffe extension: `tw.export` is the imported function, not the private module of that name."""

import griffe


class ShadowedFunctions(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs) -> None:
        for name in map(str, pkg.exports):
            if pkg[name].is_module:
                home = pkg[name].final_target.parent
                pkg.set_member(name, griffe.Alias(name, home.imports[name]))
