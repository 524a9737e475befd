"""A stand-in for the `kaggle` command. Its words and exit codes follow Kaggle/kaggle-cli at a430f0b.

The service is the JSON file that FAKE_KAGGLE names. Its "script" says what becomes of each push in turn:
    error     the service refuses the push with this text
    rejects   the service drops these sources, by kind, and starts the session anyway
    stale     for this many status calls the version before is still described
    states    the answers to the next status calls; the last one stays
    status    the status.json in the output
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path


def push(service, args):
    metadata = json.loads(Path(args.path, "kernel-metadata.json").read_text())
    if len(metadata["title"]) < 5:
        raise ValueError("Title must be at least five characters")
    if any(source.count("/") != 4 for source in metadata["model_sources"]):
        raise ValueError("Model instance version must be specified in the form of '{owner}/{model-slug}/...'")
    if any("/" not in source for source in metadata["kernel_sources"]):
        raise ValueError("Kernel must be specified in the form of '{username}/{kernel-slug}'")
    notebook = json.loads(Path(args.path, metadata["code_file"]).read_text())
    version = {"states": ["QUEUED", "RUNNING", "COMPLETE"], "stale": 0, **service["script"].pop(0)}
    if "error" in version:
        return print("Kernel push error: " + version["error"])
    rejects = version.get("rejects", {})
    if metadata["id"] in metadata["kernel_sources"] and all(v["states"] != ["COMPLETE"] for v in service["versions"]):
        rejects["kernel"] = [metadata["id"]]
    for kind, sources in rejects.items():
        print(f"The following are not valid {kind} sources and could not be added to the kernel: {sources}")
    service["versions"].append({**version, "metadata": metadata, "notebook": notebook})
    address = f"https://www.kaggle.com/code/{metadata['id']}"
    print(f"Kernel version {len(service['versions'])} successfully pushed.  Please check progress at {address}")


def described(service, kernel):
    versions = [version for version in service["versions"] if not version.get("stale")]
    if not versions:
        raise ValueError(f"Cannot access kernel '{kernel}' (Permission 'kernels.get' was denied).")
    return versions[-1]


def status(service, args):
    if service["versions"] and service["versions"][-1].get("stale"):
        service["versions"][-1]["stale"] -= 1
    version = described(service, args.kernel)
    state = version["states"].pop(0) if len(version["states"]) > 1 else version["states"][0]
    print(f'{args.kernel} has status "KernelWorkerStatus.{state}"')
    if state == "ERROR":
        print('Failure message: "Your notebook tried to allocate more memory than is available."')


def output(service, args):
    version = described(service, args.kernel)
    files = {"run/checkpoint": "large", "run/status.json": json.dumps(version["status"])} if "status" in version else {}
    for name, text in files.items():
        if re.search(args.file_pattern, name):
            Path(args.path, name).parent.mkdir(parents=True, exist_ok=True)
            Path(args.path, name).write_text(text)
            service.setdefault("downloads", []).append(name)
            print(f"Output file downloaded to {Path(args.path, name)}")
    Path(args.path, args.kernel.split("/")[1] + ".log").write_text("[]")


def main():
    parser = argparse.ArgumentParser(prog="kaggle")
    parser.add_argument("--version", action="version", version=os.environ.get("FAKE_VERSION", "Kaggle CLI 2.2.0"))
    commands = parser.add_subparsers(required=True).add_parser("kernels").add_subparsers(required=True)
    for function in (push, status, output):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        if function is not push:
            command.add_argument("kernel")
        if function is not status:
            command.add_argument("-p", "--path")
        if function is output:
            command.add_argument("--file-pattern", default="")
    args = parser.parse_args()
    file = Path(os.environ["FAKE_KAGGLE"])
    service = json.loads(file.read_text())
    print("Warning: Looks like you're using an outdated `kaggle` version")
    try:
        if service.get("outages"):
            service["outages"] -= 1
            raise OSError("503 Server Error: Service Unavailable")
        args.function(service, args)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        file.write_text(json.dumps(service))
    return 0


if __name__ == "__main__":
    sys.exit(main())
