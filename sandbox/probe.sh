# Tries the controls from inside, and prints "KEY what was seen". Every attempt is bounded, in case a control is off.
# Arguments: bytes past the file limit, bytes of a piece, pieces past the disk limit, files past the file count,
# a descriptor past the limit on open files.
exec 2>/dev/null
if [ -d /sys/class/net ]; then
  for path in /sys/class/net/*/; do path=${path%/}; read -r flags <"$path/flags"
    [ $((flags & 1)) = 1 ] && echo "interface ${path##*/}"
  done
else
  # With no flags to read, all count but the tunnels that a kernel puts, switched off, in every namespace.
  while read -r name _; do
    case $name in
      tunl0:|sit0:|gre0:|gretap0:|erspan0:|ip_vti0:|ip6_vti0:|ip6tnl0:|ip6gre0:) ;;
      *:*) echo "interface ${name%%:*}" ;;
    esac
  done </proc/net/dev
fi
env | while IFS== read -r name _; do echo "variable $name"; done
while read -r key value _; do
  case $key in Uid:|Gid:|CapEff:|CapBnd:|NoNewPrivs:|Seccomp:) echo "${key%:} $value" ;; esac
done </proc/self/status
while read -r _ path kind options _; do
  case $kind:$options in proc:*|devpts:*) ;; *:rw*) [ -d "$path" ] && [ -w "$path" ] && echo "writable $path" ;; esac
  case $options in rw*) echo "rw $path" ;; esac
done </proc/self/mounts
while read -r _ kind _ _ _ hard _; do [ "$kind" = core ] && echo "core $hard"; done </proc/self/limits
read -r text </target/source && echo "source $text"
true >/target/probe && echo "wrote /target"
for path in /proc/[0-9]*; do echo "process ${path#/proc/}"; done
true </proc/1/environ && echo "warden open"

head -c "$1" /dev/zero >/scratch/big
echo "file_bytes $(wc -c </scratch/big)"
rm /scratch/big
count=0
while [ $count -lt "$3" ] && head -c "$2" /dev/zero >/scratch/piece$count; do count=$((count + 1)); done
echo "pieces $count"
rm /scratch/piece*
count=0
while [ $count -lt "$4" ] && true >/scratch/file$count; do count=$((count + 1)); done
echo "files $count"
rm /scratch/file*
(ulimit -n "$5") && echo "descriptors raised"
echo "descriptors $(ulimit -n)"

echo kept >/scratch/kept
ln -s kept /scratch/link
echo done yes
