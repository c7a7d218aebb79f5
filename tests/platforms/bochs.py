"""Running a Linux program on Bochs's Skylake-X, which executes AVX-512 on any host.

Bochs emulates a whole PC. So this boots Debian's kernel from a CD image, whose only files are the
program, its libraries and a shell, and reads what the program prints from the serial port.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

PACKAGES = (
    "bochs bochs-term bochsbios vgabios busybox-static isolinux syslinux-common genisoimage cpio"
)
KERNEL_PACKAGE = "linux-image-cloud-amd64"
BOOT_LOADER = "/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"
KERNEL_OPTIONS = "console=ttyS0 quiet nokaslr mitigations=off clearcpuid=xsaves,xsavec"
MACHINE = """
cpu: model=corei7_skylake_x, ips=200000000
megs: 512
clock: sync=none
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.txt
display_library: term
sound: driver=dummy
speaker: enabled=0
log: bochs.log
"""
MOST_SECONDS = 1800


def _output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout


def _kernel(folder):
    """Unpacked and not installed, so that the host's own boot is left alone."""
    if not any(folder.glob("boot/vmlinuz-*")):
        depends = _output("apt-cache", "depends", KERNEL_PACKAGE, text=True)
        package = re.search(r"Depends: (\S+)", depends)[1]
        _output("apt-get", "download", package, cwd=folder)
        (archive,) = folder.glob(f"{package}_*.deb")
        files = _output("dpkg-deb", "--fsys-tarfile", archive)
        _output("tar", "--extract", "./boot", input=files, cwd=folder)
    return max(folder.glob("boot/vmlinuz-*"))


def _file_system(root, program, library, arguments):
    """An archive that Linux unpacks into memory, and starts by its `init`."""
    root.mkdir(exist_ok=True)
    for source in (program, library, shutil.which("busybox")):
        shutil.copy(source, root)
    for needed in re.findall(r"(/\S+) \(0x", _output("ldd", program, library, text=True)):
        copy = root / needed.removeprefix("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(needed, copy)
    command = shlex.join([f"/{program.name}", f"/{library.name}", *arguments])
    # The pause lets the serial port send its last bytes.
    lines = command, 'echo "exit status $?"', "/busybox sleep 1", "/busybox poweroff -f"
    (root / "init").write_text("\n".join(["#!/busybox sh", *lines, ""]))
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return _output("cpio", "--quiet", "--create", "--format=newc", input=names.encode(), cwd=root)


def run(folder: Path, program: Path, library: Path, *arguments: str):
    """Return what `program library arguments` prints. `folder` gets the working files."""
    (disc := folder / "disc").mkdir(parents=True, exist_ok=True)
    shutil.copy(_kernel(folder), disc / "linux")
    for part in BOOT_LOADER:
        shutil.copy(part, disc)
    (disc / "initrd").write_bytes(_file_system(folder / "root", program, library, arguments))
    (disc / "isolinux.cfg").write_text(f"default linux initrd=initrd {KERNEL_OPTIONS}\n")
    bootable = "-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"
    _output("genisoimage", "-quiet", "-o", folder / "boot.iso", *bootable, disc)

    (folder / "machine").write_text(MACHINE)
    (folder / "commands").write_text("continue\n")  # Debian's Bochs starts in its debugger
    (serial := folder / "serial.txt").write_text("")
    # `script` gives it the terminal that its display needs.
    command = ["script", "--quiet", "--command", "TERM=vt100 bochs -q -f machine -rc commands"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run([*command, "screen.txt"], cwd=folder, timeout=MOST_SECONDS, **streams)
    printed = serial.read_text(errors="replace")
    assert "exit status 0" in printed, printed
    return printed
