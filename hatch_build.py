"""Builds the C library into the package. Without a compiler, llmc installs without it, and the other targets work."""

import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path("llmc/runtime/engines/native")


class NativeLibraryHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return ["cmake>=3.21", "ninja"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        product = self._build(Path(self._scratch.name))
        if version == "editable":
            for stale in (*Path(self.root, PACKAGE).glob("libllmc.*"), Path(self.root, PACKAGE, "build.log")):
                stale.unlink(missing_ok=True)
            shutil.copy(product, self.root / PACKAGE)
            return
        build_data["force_include"][str(product)] = (PACKAGE / product.name).as_posix()
        if product.name != "build.log":  # ctypes loads the library, so it suits any Python
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _build(self, folder: Path) -> Path:
        """Returns the library, or the log of its failure."""
        configure = ["cmake", "-S", Path(self.root, "native"), "-B", folder, "-G", "Ninja", "-DBUILD_SHARED_LIBS=ON"]
        with (log := folder / "build.log").open("w") as output:
            try:
                for command in (configure, ["cmake", "--build", folder]):
                    subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(error, file=output)
                self.app.display_warning("llmc's C library was not built, so -t native will not run.")
                return log
        return next(path for path in folder.glob("libllmc.*") if path.suffix in (".so", ".dylib", ".dll"))
