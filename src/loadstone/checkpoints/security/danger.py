"""Which names would do harm under an ordinary unpickler.

No such list is complete. A name that is missing here is still `custom`, and is never run.
"""

import re

from loadstone.pickles.stub import Stub, describe

_RUNS = "runs commands"
_EVALUATES = "evaluates code"
_IMPORTS = "imports modules"
_FILES = "touches files"
_NETWORK = "uses the network"
_INTERNALS = "reaches into the interpreter"
UNPICKLES = "unpickles more data without limits"

# A prefix matches whole components. One that ends in * matches any ending.
_PREFIXES = {
    _RUNS: """os posix nt subprocess _posixsubprocess _winapi commands popen2 pty pipes webbrowser
        multiprocessing.util multiprocessing.process multiprocessing.context multiprocessing.pool
        concurrent.futures asyncio signal _thread threading.Thread threading.Timer platform.popen
        platform._syscmd* pip ensurepip venv distutils setuptools _osx_support _aix_support
        uuid._get_command_stdout uuid._popen imaplib torch.utils.collect_env torch.utils.cpp_extension
        torch.utils.bottleneck torch.distributed.run torch.distributed.launch numpy.distutils sh pexpect
        psutil.Popen mailcap antigravity""",
    _EVALUATES: """builtins.eval builtins.exec builtins.execfile builtins.compile builtins.apply
        builtins.input builtins.breakpoint builtins.help code codeop runpy pdb bdb timeit trace profile
        cProfile doctest
        idlelib lib2to3 test unittest.main unittest.loader types.CodeType types.FunctionType
        types.LambdaType marshal ctypes _ctypes cffi typing.get_type_hints typing._eval_type
        dataclasses._create_fn logging.config numpy.f2py numpy.testing numpy.ctypeslib sympy.sympify
        sympy.core.sympify sympy.parsing sympy.utilities.lambdify pandas.eval pandas.core.computation
        torch._dynamo.guards torch._inductor.codecache torch.jit.unsupported_tensor_ops
        torch.fx.graph_module.reduce_* torch.fx.graph_module._exec* torch.fx.graph_module._forward_from_src
        torch.fx.experimental.symbolic_shapes.ShapeEnv.evaluate* torch.ops.load_library
        torch.classes.load_library dill._dill._create_function dill._dill._create_code dill._dill._eval_repr
        cloudpickle.cloudpickle._make_function cloudpickle.cloudpickle._make_skel_func
        cloudpickle.cloudpickle._builtin_type yaml.load yaml.unsafe_load* yaml.full_load*
        numba.core.serialize torch.jit.CompilationUnit torch._C.CompilationUnit
        torch_utils.persistence._reconstruct_persistent_obj torch_utils.persistence._src_to_module
        dnnlib.tflib.network.Network tfutil.Network""",
    _IMPORTS: """builtins.__import__ importlib _frozen_importlib _frozen_importlib_external imp _imp pkgutil
        pydoc zipimport site dill._dill._import_module cloudpickle.cloudpickle.subimport
        cloudpickle.cloudpickle.dynamic_subimport torch._utils._import_dotted_name hydra.utils""",
    _FILES: """builtins.open builtins.file io.open io.open_code io.FileIO _io.open _io.open_code _io.FileIO
        _pyio codecs.open shutil tempfile fileinput linecache glob mmap dbm sqlite3 _sqlite3 zipfile tarfile
        gzip.open gzip.GzipFile bz2.open bz2.BZ2File lzma.open lzma.LZMAFile py_compile compileall winreg
        logging.FileHandler logging.handlers logging.basicConfig argparse.FileType numpy.save* numpy.loadtxt
        numpy.genfromtxt numpy.fromfile numpy.fromregex numpy.DataSource numpy.lib.npyio numpy.lib._npyio_impl
        numpy.lib._datasource numpy.lib.format torch.save torch.serialization.save torch.from_file
        torch.PyTorchFileWriter pandas.read_* pandas.io dill._dill._create_filehandle""",
    _NETWORK: """socket _socket ssl socketserver http httplib urllib.request urllib2 urllib3 requests httpx
        aiohttp ftplib smtplib poplib telnetlib nntplib xmlrpc paramiko torch.hub
        huggingface_hub.file_download
        huggingface_hub.hf_hub_download huggingface_hub.snapshot_download""",
    _INTERNALS: """sys gc inspect atexit builtins.globals builtins.locals builtins.vars builtins.setattr
        builtins.delattr builtins.exit builtins.quit _sitebuiltins unittest.mock""",
    UNPICKLES: """pickle _pickle shelve dill.load* dill._dill.load* dill._dill.Unpickler cloudpickle.load*
        joblib.load joblib.numpy_pickle.load torch.load torch.serialization.load torch.serialization._load
        torch.serialization._legacy_load torch.storage._load_from_bytes torch.jit.load
        torch.jit._serialization.load torch.package numpy.load numpy.loads numpy.core.numeric.loads
        pandas.read_pickle pandas.io.pickle multiprocessing.reduction""",
}
_HARM = {prefix: harm for harm, prefixes in _PREFIXES.items() for prefix in prefixes.split()}
_OPEN_ENDED = {prefix[:-1]: harm for prefix, harm in _HARM.items() if prefix.endswith("*")}
# Plain values that happen to live in those modules.
_HARMLESS = re.compile(
    r"(os|posix|nt)\.(stat_result|statvfs_result|terminal_size|times_result|uname_result|PathLike)"
    r"|inspect\.(Signature|Parameter|_empty|_ParameterKind)|signal\.Signals|http\.HTTPStatus"
    r"|socket\.(AddressFamily|SocketKind)"
)
# Users' own packages often have these names. Only the standard module's own members count for them.
_COMMON_NAMES = frozenset({"code", "test", "trace", "profile", "commands", "site", "sh", "pipes", "signal"})
_MEMBERS_OF_COMMON_NAMES = re.compile(
    r"code\.(Interactive\w+|interact|compile_command)|test\.support|trace\.(Trace|main)"
    r"|profile\.(run|runctx|Profile|main)\b|commands\.get(status|output)|site\.(add|exec|main)|sh\.\w+$"
    r"|pipes\.Template|signal\.(alarm|raise_signal|signal|pthread_kill)"
)
# Ray, scikit-learn, StyleGAN's forks and others carry their own copies of these packages.
_VENDORED = re.compile(
    r"^.*?\.(?=cloudpickle\.cloudpickle\.|joblib\.numpy_pickle\.|torch_utils\.persistence\.|dnnlib\.tflib\.)"
)

_HARMFUL_ATTRIBUTES = {
    **dict.fromkeys(["system", "popen", "Popen", "check_output", "check_call", "getoutput", "spawn"], _RUNS),
    **dict.fromkeys(["exec", "execfile", "runcode", "runsource", "evaluate_guards_expression"], _EVALUATES),
    "_reconstruct_persistent_obj": _EVALUATES,  # StyleGAN's, which runs the source text that it is given
    **dict.fromkeys(["import_module", "load_module", "exec_module"], _IMPORTS),
    **dict.fromkeys(
        """open tofile dump write write_text write_bytes read_text read_bytes touch unlink mkdir rmdir rmtree
        chmod symlink_to hardlink_to to_pickle to_csv from_file""".split(),  # noqa: SIM905
        _FILES,
    ),
    "urlopen": _NETWORK,
    **dict.fromkeys(
        ["os", "sys", "subprocess", "builtins", "importlib", "f_globals", "f_builtins", "gi_frame"],
        _INTERNALS,
    ),
}
# Reading these off an object is ordinary, as when a model stores a bound method.
_ORDINARY_SPECIALS = frozenset({"__call__", "__getitem__", "__len__", "__iter__", "__next__", "__name__"})
ATTRIBUTE_GETTERS = frozenset(
    {"builtins.getattr"}
    | {f"{home}.{name}" for home in ("operator", "_operator") for name in ("attrgetter", "methodcaller")}
)


def _listed(dotted: str) -> str | None:
    dotted = _VENDORED.sub("", dotted).replace("dill.dill.", "dill._dill.")
    if _HARMLESS.fullmatch(dotted):
        return None
    parts = dotted.split(".")
    if parts[0] in _COMMON_NAMES and not _MEMBERS_OF_COMMON_NAMES.match(dotted):
        return None
    for length in range(len(parts), 0, -1):
        if harm := _HARM.get(".".join(parts[:length])):
            return harm
    return next((harm for prefix, harm in _OPEN_ENDED.items() if dotted.startswith(prefix)), None)


def harm_of_attribute(path: str) -> str | None:
    """What reading the dotted attribute `path` off any object could lead to."""
    for part in path.split("."):
        if part.startswith("__") and part.endswith("__") and part not in _ORDINARY_SPECIALS:
            return _INTERNALS
        if part in _HARMFUL_ATTRIBUTES:
            return _HARMFUL_ATTRIBUTES[part]
    return None


def harm_of(module: str, name: str) -> str | None:
    """What the global `name` of `module` does when it is called, if that is known to be harmful."""
    if harm := _listed(f"{module}.{name}"):
        return harm
    parts = name.split(".")
    if len(parts) == 1:
        # A module offers whatever it imported, so `anything.system` may well be os.system.
        is_reexport = name in ("eval", "__builtins__", "__import__") or name in _HARMFUL_ATTRIBUTES
        return (_HARMFUL_ATTRIBUTES.get(name) or _EVALUATES) if is_reexport else None
    # From protocol 4 a name can walk from any module to another, as in `serialization.os.system`.
    walked = (_listed(".".join(parts[start:])) for start in range(len(parts) - 1))
    return next(filter(None, walked), None) or harm_of_attribute(name)


def harm_of_getter(stub: Stub) -> str | None:
    facts = describe(stub)
    names = facts.args[1:2] if facts.name.endswith("getattr") else facts.args[:1]
    if facts.name.endswith("attrgetter"):
        names = facts.args
    for name in names:
        if not isinstance(name, str):
            return "reads an attribute whose name the file computes"
        if harm := harm_of_attribute(name[:1000]):
            return harm
    return None
