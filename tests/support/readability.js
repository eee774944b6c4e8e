// Lists what is hard to read on a page. The contrast ratio is that of WCAG 2.
() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const luminance = (colour) => {
    const linear = channels(colour).map((v) =>
      (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4,
    );
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  };
  const background = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? background(element.parentElement) : colour;
  };
  const root = document.querySelector("dialog[open]") ?? document.body;
  const found = [];
  const scroller = root === document.body ? document.documentElement : root;
  if (scroller.scrollWidth > innerWidth) found.push(`${scroller.scrollWidth} pixels wide`);
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  let texts = 0;
  for (let node; (node = walker.nextNode());) {
    const element = node.parentElement;
    if (!node.data.trim() || element.closest("svg") || !element.checkVisibility()) continue;
    texts++;
    const [dark, light] = [getComputedStyle(element).color, background(element)]
      .map(luminance)
      .sort((a, b) => a - b);
    if ((light + 0.05) / (dark + 0.05) < 4.5) found.push(`low contrast: ${node.data}`);
    for (const word of node.data.matchAll(/\d[\d.,]*(e[-+]\d+)?|[a-z]+/gi)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (range.getClientRects().length > 1) found.push(`broken: ${word[0]}`);
    }
  }
  return texts > 20 ? found : ["no text"];
};
