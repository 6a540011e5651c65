"""Install the peers on demand, each in a separate environment."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

JAR = "com.linkedin.sparktfrecord:spark-tfrecord_2.12:0.7.0"


class Unavailable(Exception):
    """A peer could not be installed."""


@dataclass(frozen=True)
class Environment:
    name: str
    requirements: tuple[str, ...]


# seqrecords also runs in this environment, from the checkout, so its dependencies are included.
SPARK_3_5 = Environment(
    "spark-3.5",
    ("pyspark==3.5.*", "pandas", "pyarrow", "numpy", "isal", "tqdm", "google-auth", "requests", "tenacity", "urllib3"),
)
DATASETS = Environment("datasets", ("datasets==5.2.0",))
LANCE = Environment("lance", ("pylance==15.0.0", "numpy"))
LITDATA = Environment("litdata", ("litdata==0.2.78", "pyarrow"))


def interpreter(environment: Environment, cache: Path) -> Path:
    """Return the environment's Python, after creating it if it is missing or its requirements have changed."""
    folder = cache / "peers" / environment.name
    python, stamp = folder / "bin" / "python", folder / "requirements.txt"
    wanted = "\n".join(environment.requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        _install(environment.name, cache, [sys.executable, "-m", "venv", "--clear", folder])
        _install(environment.name, cache, [python, "-m", "pip", "install", *environment.requirements])
        stamp.write_text(wanted)
    return python


def jar(cache: Path) -> Path:
    """Return linkedin's spark-tfrecord jar, after fetching it with Maven if it is missing."""
    _, artifact, version = JAR.split(":")
    path = cache / "peers" / f"{artifact}-{version}.jar"
    if not path.exists():
        if not shutil.which("mvn"):
            raise Unavailable("mvn is not on the PATH")
        _install(artifact, cache, ["mvn", "-B", "dependency:copy", f"-Dartifact={JAR}", "-DoutputDirectory=peers"])
    return path


def _install(name: str, cache: Path, command: list[str | Path]) -> None:
    log = cache / "logs" / f"install-{name}.log"
    print(f"installing {name}: {' '.join(map(str, command[1:]))}", file=sys.stderr)
    with log.open("w") as output:
        if subprocess.run(command, cwd=cache, stdout=output, stderr=subprocess.STDOUT, check=False).returncode:
            raise Unavailable(f"could not install {name}; see {log}")
