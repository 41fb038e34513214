// A picture is its thumbnail at once, and then the image's own file in its place if the browser finds that.

const THUMBNAILS = JSON.parse(byId("thumbnails").textContent) ?? { strips: [], order: [] };
const SETTLE_MS = 120; // a tile that scrolls past sooner never opens its file
const thumbnailOf = new Map();

{
  let position = 0;
  for (const strip of THUMBNAILS.strips) {
    for (let place = 0; place < strip.count; place++) thumbnailOf.set(THUMBNAILS.order[position++], { strip, place });
  }
}

// The first of these addresses that gives an image, or nothing.
async function firstImage(addresses) {
  for (const src of addresses) {
    const image = element("img", { src, alt: "", draggable: false, decoding: "async" });
    const loaded = await new Promise((resolve) => {
      image.onload = () => resolve(true);
      image.onerror = () => resolve(false);
    });
    if (loaded) return image;
  }
}

function fileAddresses(row) {
  const { roots, rootOf, tails } = TABLE.links;
  const tail = tails[row] ?? TABLE.names[row].split("/").map(encodeURIComponent).join("/");
  return (roots[rootOf[row]] ?? []).map((root) => `${root}/${tail}`);
}

async function thumbnail(row) {
  if (!thumbnailOf.has(row)) return;
  const { strip, place } = thumbnailOf.get(row);
  const image = await (strip.image ??= firstImage([strip.address]));
  if (!image) return;
  const height = image.naturalHeight / strip.count;
  const canvas = element("canvas", { width: image.naturalWidth, height });
  canvas.getContext("2d").drawImage(image, 0, -place * height);
  return canvas;
}

async function fill(box, row, wait) {
  const small = await thumbnail(row);
  if (small) box.replaceChildren(small);
  await new Promise((resolve) => setTimeout(resolve, wait));
  if (!box.isConnected) return;
  const file = await firstImage(fileAddresses(row));
  await file?.decode().catch(() => {}); // a huge file may refuse this, and still be drawn
  if (file || !small) box.replaceChildren(file ?? element("span", {}, TABLE.names[row]));
}

function picture(row, wait = SETTLE_MS) {
  const box = element("div", { className: "picture" });
  fill(box, row, wait);
  return box;
}
