// Follow a Node application as it runs, and write the events that observe.py reads. None of its code is replaced.
//
// A breakpoint whose condition is false never stops, so each condition only notes that its line ran. Whatever a line
// starts inherits an asynchronous context, which says whether that line was the sink.
'use strict';
const { AsyncLocalStorage } = require('async_hooks');
const children = require('child_process');
const fs = require('fs');
const http = require('http');
const inspector = require('inspector');
const Module = require('module');
const net = require('net');
const paths = require('path');
const { fileURLToPath } = require('url');

const MARKER = 'vulnhunt', RESULT = 'vulnhunt-result', NEAR_LINES = 300;
const plain = { ...fs };
const work = process.env.VULNHUNT_WORK;
const wanted = JSON.parse(plain.readFileSync(`${work}/case.json`, 'utf8'));
const events = plain.openSync(`${work}/events`, 'a');
const context = new AsyncLocalStorage();

const note = (...notes) => plain.writeSync(events, notes.map((each) => JSON.stringify(each) + '\n').join(''));
const holds = (lines, file, line) => file === lines.file && lines.first <= line && line <= lines.last;
const quietly = (action) => { try { return action(); } catch { return undefined; } };

function relative(name) {
  const path = name.startsWith('file:') ? fileURLToPath(name) : name;
  return path.startsWith(wanted.root + '/') && !path.includes('/node_modules/') ? path.slice(wanted.root.length + 1) : null;
}

// The target's own line that is nearest to what is happening now, if one is on the stack.
function caller() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  Object.assign(Error, { prepareStackTrace: (_, sites) => sites, stackTraceLimit: 100 });
  const site = new Error().stack.find((each) => relative(each.getFileName() || ''));
  Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  return site && [relative(site.getFileName()), site.getLineNumber()];
}

function effect(kind, value) {
  const place = caller();
  const atSink = place ? holds(wanted.sink, ...place) : context.getStore() === true;
  // On changed source no line is relied on, so the input has got in if the target's code passes it on.
  if (wanted.functions && place && kind !== 'handed') note(['entered', null]);
  if (kind !== 'handed') note(['at_sink', atSink], [kind, value], ['at_sink', false]);
  else if (atSink) note([kind, value]);
}

function before(owner, names, look) {
  for (const name of names.filter((each) => typeof owner[each] === 'function')) {
    owner[name] = new Proxy(owner[name], {
      apply(original, self, values) {
        quietly(() => look(values, name, self));
        return Reflect.apply(original, self, values);
      },
    });
  }
}

const marked = (values) => values.flatMap((each) => (each?.constructor === Object ? Object.values(each) : each))
  .filter((each) => typeof each === 'string' || Buffer.isBuffer(each)).map(String).filter((each) => each.includes(MARKER));

function followLines() {
  const session = new inspector.Session();
  const post = (method, options) => { let found; session.post(method, options, (_, result) => { found = result; }); return found; };
  const places = [wanted.entry, wanted.sink, ...wanted.steps.map(([file, line]) => ({ file, first: line, last: line }))];
  globalThis[Symbol.for(MARKER)] = (file, line, isReturn) => {
    const atSink = holds(wanted.sink, file, line);
    if (file === wanted.sink.file) context.enterWith(atSink && !isReturn);
    if (isReturn) return;
    // A statement that spans lines may have no place to stop on the one that is cited.
    const cited = places.filter((each) => holds(each, file, line) || (atSink && holds(wanted.sink, each.file, each.first)));
    if (cited.length) note(['line', [file, line]], ...cited.slice(1).map((each) => ['line', [each.file, each.first]]));
    if (holds(wanted.entry, file, line)) note(['entered', null]);
    if (atSink) note(['reached', null]);
  };
  session.connect();
  session.on('Debugger.scriptParsed', ({ params: { url, scriptId } }) => {
    const file = relative(url);
    const own = places.filter((each) => each.file === file);
    if (!own.length) return;
    const isNear = (line) => own.some((each) => each.first - NEAR_LINES <= line && line <= each.last + NEAR_LINES);
    for (let start = { scriptId, lineNumber: 0 }; start;) {
      const { locations = [] } = post('Debugger.getPossibleBreakpoints', { start }) || {};
      for (const { lineNumber, columnNumber, type } of locations.filter((each) => isNear(each.lineNumber + 1))) {
        const values = JSON.stringify([file, lineNumber + 1, type === 'return']);
        const condition = `void globalThis[Symbol.for('${MARKER}')](...${values})`;
        post('Debugger.setBreakpoint', { location: { scriptId, lineNumber, columnNumber }, condition });
      }
      const last = locations[locations.length - 1]; // it gives a thousand at a time
      start = locations.length >= 1000 && { scriptId, lineNumber: last.lineNumber, columnNumber: last.columnNumber + 1 };
    }
  });
  post('Debugger.enable');
}

function onCommand(command) {
  if (command.includes(RESULT)) { // credit a result to the command before this one, which may still be running
    const runs = (id) => quietly(() => plain.readFileSync(`/proc/${id}/cmdline`, 'latin1').includes(RESULT));
    for (const deadline = Date.now() + 500; Date.now() < deadline && plain.readdirSync('/proc').some(runs););
    const result = paths.join(wanted.outside, RESULT);
    quietly(() => { note(['result', plain.readFileSync(result, 'utf8').slice(0, 10)]); plain.unlinkSync(result); });
  }
  if (command.includes(MARKER)) effect('command', command);
}

function onPath([path], name) {
  if (!String(path).includes(MARKER) || plain.realpathSync(paths.dirname(String(path))) !== wanted.outside) return;
  const action = /^(unlink|rm)/.test(name) ? 'removed' : /write|append/i.test(name) ? 'opened for writing' : 'opened';
  if (action === 'opened for writing' || plain.statSync(path).isFile()) effect('path', `${action} ${paths.resolve(String(path))}`);
}

// SQLite is not asked what it ran, so a statement counts once its driver has taken it without an error.
function watchSqlite(Database) {
  for (const name of ['exec', 'prepare', 'run', 'get', 'all', 'each'].filter((each) => Database.prototype[each])) {
    const original = Database.prototype[name];
    Database.prototype[name] = function (sql, ...rest) {
      if (!String(sql).includes(MARKER)) return original.call(this, sql, ...rest);
      const place = caller();
      const atSink = place ? holds(wanted.sink, ...place) : context.getStore() === true;
      const ran = () => note(['at_sink', atSink], ['sql', sql], ['at_sink', false], ...(wanted.functions ? [['entered', null]] : []));
      if (!this.serialize) {
        try {
          const result = original.call(this, sql, ...rest);
          ran();
          return result;
        } catch (error) {
          note(['error', { text: String(error).slice(0, 300) }]);
          throw error;
        }
      }
      const at = rest.findIndex((each) => typeof each === 'function'), callback = rest[at];
      rest[at < 0 ? rest.length : at] = function (error, ...rows) {
        if (!error) ran();
        else note(['error', { text: String(error).slice(0, 300) }]);
        return callback?.call(this, error, ...rows);
      };
      return original.call(this, sql, ...rest);
    };
  }
}

const WATCHERS = {
  watch_code: () => process.on(MARKER, () => effect('code', 'JavaScript function of its choosing (process.emit)')),
  watch_command() {
    before(children.ChildProcess.prototype, ['spawn'], ([{ args }]) => onCommand(args.join(' ')));
    before(children, ['execSync', 'execFileSync', 'spawnSync'], ([command, more]) => onCommand([command, Array.isArray(more) ? more : []].flat().join(' ')));
  },
  watch_path() {
    const names = ['open', 'readFile', 'writeFile', 'appendFile', 'unlink', 'rm'];
    before(fs, [...names, ...names.map((each) => `${each}Sync`), 'createReadStream', 'createWriteStream'], onPath);
    before(fs.promises, names, onPath);
  },
  watch_sql() {
    WATCHERS.watch_ssrf();
    const load = Module._load, watched = new WeakSet();
    Module._load = function (name, ...rest) {
      const loaded = load.call(this, name, ...rest);
      const Database = { sqlite3: loaded?.Database, 'better-sqlite3': loaded, 'node:sqlite': loaded?.DatabaseSync }[name];
      if (Database?.prototype && !watched.has(Database) && watched.add(Database)) watchSqlite(Database);
      return loaded;
    };
  },
  // What another process then does with these bytes is the sink's doing.
  watch_ssrf: () => before(net.Socket.prototype, ['write'], (values, _, socket) => socket.server || marked(values).forEach((text) => effect('sent', text))),
  watch_xss: () => before(http.ServerResponse.prototype, ['setHeader', 'writeHead', 'write', 'end'], (values) => marked(values).forEach((text) => effect('handed', text))),
  watch_redirect: () => WATCHERS.watch_xss(),
};

if (WATCHERS[wanted.watcher]) {
  if (!wanted.functions) followLines();
  WATCHERS[wanted.watcher]();
  Module.syncBuiltinESMExports();
}
