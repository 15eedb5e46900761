# Prints "tool NAME VERSION-TEXT" and "package NAME VERSION" for what this sandbox holds.
for tool in python3 node gcc g++ clang make bash perl ruby php java go rustc git sqlite3 curl; do
  command -v "$tool" >/dev/null || continue
  case $tool in go) flag=version ;; java) flag=-version ;; *) flag=--version ;; esac
  (text=$("$tool" $flag 2>&1) && set -f && echo tool "$tool" $text) &
done
command -v python3 >/dev/null && python3 -c '
import importlib.metadata as m
print("".join("package %s %s\n" % (d.metadata["Name"], d.version) for d in m.distributions()))
' >"$TMPDIR/packages"
wait
cat "$TMPDIR/packages"
exit 0
