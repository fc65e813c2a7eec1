// BullMQ on Node. With no argument it answers the requests of client.py; with `worker` it is the worker.
const { randomBytes } = require("node:crypto");
const fs = require("node:fs");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");

const PATIENCE = 30;
const trial = JSON.parse(process.env.BENCH_TRIAL);
const { hostname: host, port } = new URL(trial.url);
const connection = { host, port: Number(port) };
const now = () => performance.now() / 1000;

// Node cannot map a file, so the count is written to its slot once for each turn of the event loop.
function claimCounter() {
  const owners = `${trial.folder}/owners`;
  fs.appendFileSync(owners, `${process.pid}\n`);
  const slot = fs.readFileSync(owners, "utf8").split("\n").indexOf(String(process.pid));
  const file = fs.openSync(`${trial.folder}/counters`, "r+");
  let count = 0;
  let pending = null;
  const write = () => {
    pending = null;
    fs.writeSync(file, BigInt64Array.of(BigInt(count)), 0, 8, slot * trial.slot_bytes);
  };
  return () => {
    count += 1;
    pending ??= setImmediate(write);
  };
}

function serve() {
  const count = claimCounter();
  const work = async ({ data: [number] }) => {
    if (trial.sleep) await sleep(trial.sleep * 1000);
    count();
    return number;
  };
  new Worker("bench", work, { connection, concurrency: trial.sleep ? trial.concurrency : 64 });
}

class Client {
  queue = new Queue("bench", { connection, defaultJobOptions: { removeOnComplete: !trial.keep_results } });
  text = randomBytes((trial.payload_bytes * 3) / 4).toString("base64");
  sent = 0;
  sample = [];

  workers() {
    return [[process.execPath, __filename, "worker"]];
  }

  waiting() {
    return this.queue.getWaitingCount();
  }

  async enqueue({ count, seconds, batch, bulk }) {
    const [first, start] = [this.sent, now()];
    while (this.sent < first + count && now() - start < seconds) {
      const length = Math.min(batch, first + count - this.sent);
      const jobs = Array.from({ length }, () => ({ name: "task", data: [this.sent++, this.text] }));
      let last;
      if (bulk) last = (await this.queue.addBulk(jobs)).at(-1);
      else for (const { name, data } of jobs) last = await this.queue.add(name, data);
      this.sample.push([this.sent - 1, last.id]);
    }
    return { count: this.sent - first, seconds: now() - start };
  }

  results({ most }) {
    const step = Math.floor(this.sample.length / most) + 1;
    const sample = [...this.sample].reverse().filter((_, index) => index % step === 0);
    return Promise.all(sample.map(async ([number, id]) => [number, await this.result(id)]));
  }

  async round_trips({ seconds }) {
    const trips = [];
    for (const deadline = now() + seconds; now() < deadline; this.sent++) {
      await sleep(2 + Math.random() * 4);
      const start = now();
      const { id } = await this.queue.add("task", [this.sent, this.text]);
      trips.push([this.sent, await this.result(id), now() - start]);
    }
    return trips;
  }

  async result(id) {
    for (const deadline = now() + PATIENCE; now() < deadline; ) {
      const job = await this.queue.getJob(id);
      if (job.finishedOn) return job.returnvalue;
    }
    throw new Error(`job ${id} has no result`);
  }
}

async function answer() {
  const client = new Client();
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [name, request] = JSON.parse(line);
    console.log(JSON.stringify(await client[name](request)));
  }
  await client.queue.close();
}

if (process.argv[2] === "worker") serve();
else answer();
